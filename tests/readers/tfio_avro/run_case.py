"""Runs a case of `cases.py` and gives its batches as plain lists.

As a program it runs the original, under an interpreter that has tensorflow-io and nothing of ours.
"""

import collections
import json
import multiprocessing
import sys

import tensorflow as tf

MAX_BATCHES = 12
TRIES = 5
PROCESSES = 3


def run(api, arguments):
    """`api` has `make_avro_record_dataset` and `VarLenFeatureWithRank`."""
    kinds = {
        "fixed": tf.io.FixedLenFeature,
        "sparse": tf.io.SparseFeature,
        "varlen": api.VarLenFeatureWithRank,
    }
    features = {
        key: kinds[kind](**{**options, "dtype": tf.as_dtype(options["dtype"])})
        for key, (kind, options) in arguments["features"].items()
    }
    dataset = api.make_avro_record_dataset(**{**arguments, "features": features})
    return [
        {key: plain(value) for key, value in batch.items()} for batch in dataset.take(MAX_BATCHES)
    ]


def plain(tensor):
    if isinstance(tensor, tf.SparseTensor):
        return {
            "indices": tensor.indices.numpy().tolist(),
            "values": plain(tensor.values),
            "shape": tensor.dense_shape.numpy().tolist(),
        }
    return [tensor.dtype.name, _as_text(tensor.numpy().tolist())]


def _as_text(value):
    if isinstance(value, list):
        return list(map(_as_text, value))
    return value.decode("latin-1") if isinstance(value, bytes) else value


def _send_results(api, arguments, pipe):
    for _ in range(TRIES):
        try:
            pipe.send(json.dumps(run(api, arguments), sort_keys=True))
        except (tf.errors.OpError, ValueError, TypeError) as error:
            print(error, file=sys.stderr)
            pipe.send('"error"')


def _outcomes(api, arguments):
    """What a call gives, commonest first.

    The original's results for lists vary from run to run, and some calls end its process. So each
    call is tried several times, in processes of its own.
    """
    context = multiprocessing.get_context("fork")
    seen = collections.Counter()
    for _ in range(PROCESSES):
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(target=_send_results, args=(api, arguments, theirs))
        process.start()
        process.join(20)
        process.kill()
        while ours.poll():
            seen[ours.recv()] += 1
        if process.exitcode == 0:
            break
        seen['"crash"'] += 1
    return [json.loads(outcome) for outcome, _ in seen.most_common()]


if __name__ == "__main__":
    import tensorflow_io as tfio

    # These load on first use, which is slow, so it is done once before the forks.
    tfio.python.ops.core_ops.io_parse_avro  # noqa: B018
    tf.autograph.to_graph(_as_text)
    print(
        json.dumps([_outcomes(tfio.experimental.columnar, call) for call in json.load(sys.stdin)])
    )
