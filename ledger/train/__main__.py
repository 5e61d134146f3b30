"""The command line: Hydra's overrides in, an exit status out."""

import gc
import sys
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from ledger import LedgerError
from ledger.train.config import resolve
from ledger.train.ranks import process_group
from ledger.train.trainer import train

# A wheel has conf/ inside the package, and a checkout has it beside the package.
PACKAGE = Path(__file__).resolve().parents[1]
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"


@hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")
def main(composed: DictConfig) -> None:
    gc.freeze()  # spares each full collection, and the exit, a walk through all that torch imported
    try:
        config = resolve(composed, HydraConfig.get().overrides.task)
        with process_group() as device:
            status = train(config, device)
    except LedgerError as error:
        sys.stderr.write(f"error: {error}\n")
        status = 2
    sys.exit(status)


if __name__ == "__main__":
    main()
