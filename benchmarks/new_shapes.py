"""Times a first and a second pass of the engine over inputs of many lengths, as a text encoder gets them.

    python benchmarks/new_shapes.py MODEL [--sentences 200] [--longest 128]

MODEL is a quantized encoder whose inputs are all [batch, tokens] of int64, such as all-MiniLM-L6-v2. The first pass
includes planning each length and packing the weights. With QUANTKIT_CACHE set to an empty folder, it also includes
compiling the kernels.
"""

import argparse
import time

import numpy as np

from quantkit import Engine

_FEWEST_TOKENS, _WORDS = 4, range(1000, 20000)


def sentences(names, count, longest):
    """Every length is as likely as any other, which gives more shapes than real text has."""
    rng = np.random.default_rng(0)
    for length in rng.integers(_FEWEST_TOKENS, longest + 1, count):
        ids = rng.integers(_WORDS.start, _WORDS.stop, (1, length))
        yield {name: ids if "input" in name else np.full_like(ids, "mask" in name) for name in names}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--sentences", type=int, default=200)
    parser.add_argument("--longest", type=int, default=128)
    given = parser.parse_args()
    engine = Engine(given.model, threads=1)
    feeds = list(sentences([info.name for info in engine.get_inputs()], given.sentences, given.longest))
    lengths = {array.shape for feed in feeds for array in feed.values()}
    print(f"{len(feeds)} sentences of {len(lengths)} lengths, one thread\n")
    print("| Pass | Seconds | CPU seconds |\n|---|---|---|")
    for name in ("first", "second"):
        start, cpu_start = time.perf_counter(), time.process_time()
        for feed in feeds:
            engine.run(None, feed)
        print(f"| {name} | {time.perf_counter() - start:.1f} | {time.process_time() - cpu_start:.1f} |")


if __name__ == "__main__":
    main()
