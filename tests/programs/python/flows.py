"""Marks a block at each kind of place that Python code can be at."""

import asyncio
import itertools
import multiprocessing
import os
import threading

from witness import mark

sizes = itertools.count(7_700_001)


def here():
    mark(next(sizes))


def numbers():
    try:
        while True:
            here()
            yield
    except KeyError:
        here()


def delegate():
    yield from numbers()


def resume(generator):
    next(generator)


async def task():
    here()
    await asyncio.sleep(0)
    here()


async def tasks():
    await asyncio.gather(task(), task())


class Hot:
    def __init__(self, is_last):
        if is_last:
            here()


class Doomed:
    def __del__(self):
        here()


def größe_関数_𐐷():
    here()


def generated():
    """Code that is freed, so that other code comes to lie at its address."""
    for number in range(100):
        scope = {"here": here}
        exec(compile("\n" * number + f"def f{number}():\n here()", f"file{number}.py", "exec"), scope)  # noqa: S102
        scope[f"f{number}"]()
        scope.clear()
    # Its table of lines has long steps in both directions, and is longer than a record.
    far = "for _ in 1, 2:\n" + " x = str(1)\n" * 4000 + "\n" * 70_000 + " here()\nhere()"
    exec(compile(far, "far.py", "exec"))  # noqa: S102


def after_main():
    """The main thread is in Py_FinalizeEx by now, waiting for this one."""
    threading.main_thread().join()
    here()


def main():
    generator = delegate()
    next(generator)
    resume(generator)
    try:
        generator.throw(KeyError)
    except StopIteration:
        pass
    asyncio.run(tasks())
    [here() for _ in range(2)]
    sorted([1], key=lambda _: here())
    max(
        [1],
        [2],
        key=lambda _: len(
            [
                here(),
            ]
        ),
    )
    for number in range(3000):
        Hot(number == 2999)
    Doomed()

    class Body:
        here()

    größe_関数_𐐷()
    generated()
    for method in "fork", "spawn":
        with multiprocessing.get_context(method).Pool(1) as pool:
            pool.apply(mark, [next(sizes)])
            pool.close()
            pool.join()
    size = next(sizes)
    if os.fork() == 0:
        mark(size)
        os._exit(0)
    os.wait()
    # In a free-threaded build, each runs its own copy of the bytecode.
    for target in here, here, after_main:
        threading.Thread(target=target).start()


if __name__ == "__main__":
    main()
