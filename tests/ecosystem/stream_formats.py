"""Small datasets of several shards, written by litdata and by Mosaic Streaming. A sample holds its own number."""

from litdata.streaming import Cache
from streaming import MDSWriter

SAMPLES = 96


def write_litdata(folder):
    folder.mkdir(exist_ok=True)
    cache = Cache(str(folder), chunk_size=10)
    for number in range(SAMPLES):
        cache[number] = {"number": number}
    cache.done()
    cache.merge()


def write_mosaic(folder):
    with MDSWriter(out=str(folder), columns={"number": "int", "text": "str"}, size_limit=1024) as writer:
        for number in range(SAMPLES):
            writer.write({"number": number, "text": "words " * 10})
