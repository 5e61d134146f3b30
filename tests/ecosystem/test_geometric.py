"""PyTorch Geometric: batches of graphs, and subgraphs around nodes."""

from functools import partial

import pytest
import torch
from torch.utils.data import DistributedSampler
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData, InMemoryDataset
from torch_geometric.loader import DataLoader, NodeLoader
from torch_geometric.sampler import BaseSampler, SamplerOutput
from torch_geometric.transforms import RandomJitter

import ledger
from tests.ecosystem import harness
from tests.ecosystem.harness import Job


def graph(seed, nodes):
    generator = torch.Generator().manual_seed(seed)
    edges = torch.randint(nodes, (2, 6 * nodes), generator=generator)
    return Data(pos=torch.rand(nodes, 3, generator=generator), edge_index=edges, y=torch.full((nodes,), seed))


class Graphs(InMemoryDataset):
    def __init__(self):
        super().__init__(transform=RandomJitter(0.1))
        self.data, self.slices = self.collate([graph(index, 3 + index % 5) for index in range(46)])


def graphs(batch_size, **options):
    data = Graphs()
    return DataLoader(data, batch_size, sampler=DistributedSampler(data), **options)


class HalfOfTheNeighbours(BaseSampler):
    """In place of `NeighborSampler`, which needs a compiled extension. `NeighborLoader` is a `NodeLoader` with that."""

    def __init__(self, edges):
        self.edges = edges

    def sample_from_nodes(self, inputs):
        kept = (torch.isin(self.edges[1], inputs.node) & (torch.rand(self.edges.shape[1]) < 0.5)).nonzero()[:, 0]
        nodes, (row, col) = self.edges[:, kept].unique(return_inverse=True)
        return SamplerOutput(nodes, row, col, kept, metadata=(inputs.input_id, inputs.time))

    def sample_from_edges(self, inputs, neg_sampling=None):
        raise NotImplementedError


def nodes(**options):
    data = graph(0, 46)
    settings = {"batch_size": 8, "sampler": DistributedSampler(range(46)), "transform": RandomJitter(0.1)}
    return NodeLoader(data, HalfOfTheNeighbours(data.edge_index), **settings, **options)


def tensors(batch):
    return [batch.pos, *(value for _, value in sorted(batch) if isinstance(value, torch.Tensor))]


DIGEST = {"digest": True}
JOBS = {
    "graphs": Job(partial(graphs, 8), tensors, options=DIGEST),
    "graphs in workers": Job(partial(graphs, 4, num_workers=1), tensors, 2, DIGEST),
    "nodes": Job(partial(nodes, filter_per_worker=False), tensors, options=DIGEST),
    "nodes, filtered after the workers": Job(partial(nodes, filter_per_worker=False, num_workers=2), tensors),
    "nodes, filtered in the workers": Job(partial(nodes, filter_per_worker=True, num_workers=1), tensors, 1, DIGEST),
}


@pytest.fixture(params=JOBS)
def job(request):
    return JOBS[request.param]


class TestJobs(harness.JobTests):
    pass


def typed(one):
    return HeteroData({"atom": {"pos": one.pos}, ("atom", "bond", "atom"): {"edge_index": one.edge_index}})


def with_edge_index(one):
    return Data(pos=one.pos, edge_index=EdgeIndex(one.edge_index))


@pytest.mark.parametrize("convert", [Data.clone, typed, with_edge_index])
def test_a_digest_notices_one_changed_edge(run, convert):
    data = [convert(graph(index, 4)) for index in range(8)]
    with ledger.record(DataLoader(data, 4), run, digest=True) as loader:
        list(loader)
    assert len(list(ledger.replay(DataLoader(data, 4), run))) == 2
    edges = data[5].edge_stores[0].edge_index
    edges = edges.as_tensor() if isinstance(edges, EdgeIndex) else edges
    edges[0, 0] = (edges[0, 0] + 1) % 4
    with pytest.raises(ledger.LedgerError, match=r"Step \d of rank 0 was recorded with the digest"):
        list(ledger.replay(DataLoader(data, 4), run))


def test_a_dataset_that_was_shuffled_anew_is_refused(run):
    def split(seed):
        torch.manual_seed(seed)
        return DataLoader(Graphs().shuffle()[:32], 4, shuffle=True)

    with ledger.record(split(0), run) as loader:
        next(iter(loader))
        state = loader.state_dict()
    with ledger.record(split(0), run) as loader:
        loader.load_state_dict(state)
    with pytest.raises(ledger.LedgerError, match="indices had the fingerprint"), ledger.record(split(1), run) as loader:
        loader.load_state_dict(state)
