"""The command line: Hydra's overrides in, an exit status out."""

import gc
import os
import sys
import traceback
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from ledger import LedgerError
from ledger.train.bisecting import bisect
from ledger.train.command_line import allow_lazy_help, with_path_quoted, with_secrets_hidden
from ledger.train.config import Config, resolve
from ledger.train.console import output_reserved
from ledger.train.hydra_versions import VERSION_BASE
from ledger.train.ranks import is_lost_rank, process_group
from ledger.train.trainer import train

# A wheel has conf/ inside the package, and a checkout has it beside the package.
PACKAGE = Path(__file__).resolve().parents[1]
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"


def main() -> None:
    allow_lazy_help()
    sys.argv[1:] = (with_path_quoted(with_secrets_hidden(argument)) for argument in sys.argv[1:])
    _run()


@hydra.main(config_path=str(CONF), config_name="config", **VERSION_BASE)
def _run(composed: DictConfig) -> None:
    gc.freeze()  # spares each full collection, and the exit, a walk through all that torch imported
    try:
        status = _launch(resolve(composed, HydraConfig.get().overrides.task))
    except LedgerError as error:
        status = _fail(error, str(error), 2)
    except RuntimeError as error:
        if not is_lost_rank(error):
            raise
        advice = "If it has ended, its own output says why. Otherwise check the network"
        status = _fail(error, f"This rank lost contact with another. {advice}: {str(error).splitlines()[0]}", 1)
    sys.exit(status)


def _launch(config: Config) -> int:
    if config.bisect is None:
        with process_group() as device:
            return train(config, device)
    with output_reserved() as output, process_group() as device:
        bisect(config, device, output)
    return 0


def _fail(error: Exception, message: str, status: int) -> int:
    if os.environ.get("HYDRA_FULL_ERROR") == "1":
        traceback.print_exception(error)
    sys.stderr.write(f"error: {message}\n")
    return status


if __name__ == "__main__":
    main()
