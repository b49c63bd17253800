import numpy as np
import tensorflow as tf

from oracle import floats, row, table

LOGITS = floats(6, 3, 4)
LENGTHS = np.int32([6, 4, 3])


def labelled(*labels, lengths=LENGTHS):
    indices = [(example, place) for example, own in enumerate(labels) for place in range(len(own))]
    values = np.concatenate(labels).astype(np.int32)
    return {
        "inputs": LOGITS,
        "labels_indices": np.int64(indices),
        "labels_values": values,
        "sequence_length": lengths,
    }


def blank_first(inputs, indices, values, lengths):
    loss, gradient = tf.raw_ops.CTCLoss(
        inputs=tf.roll(inputs, -1, 2),
        labels_indices=indices,
        labels_values=values - 1,
        sequence_length=lengths,
    )
    return loss, tf.roll(gradient, 1, 2)


LABELS = labelled([0, 1, 1], [2, 3], [1, 1])

test_loss = table(
    row("CTCLoss", **LABELS).grad(),
    row("CTCLoss", **LABELS, ctc_merge_repeated=False, preprocess_collapse_repeated=True),
    # The second example is too long, and no path spells the third.
    row(
        "CTCLoss",
        **labelled([0, 1, 1], [2, 0], [1, 1], lengths=np.int32([5, 1, 2])),
        ignore_longer_outputs_than_inputs=True,
    ),
    row("CTCLoss", **LABELS | {"sequence_length": np.int32([2, 4, 3])}).fails(),
    row("CTCLoss", **LABELS | {"sequence_length": np.int32([7, 4, 3])}).fails(),
    row("CTCLoss", **labelled([0, 3, 1], [2, 3], [1, 1])).fails(),
    row("CTCLoss", **labelled([0, 1, 1], [], [1, 1, 2, 2], lengths=np.int32([6, 6, 6]))).fails(),
    row("CTCLossV2", **labelled([1, 2, 2], [3, 1], [2, 2])).like(blank_first),
)

SCORES = {"inputs": floats(20, 4, 5), "sequence_length": np.int32([20, 13, 2, 17])}

test_decoding = table(
    row("CTCGreedyDecoder", **SCORES),
    row("CTCGreedyDecoder", **SCORES, merge_repeated=True, blank_index=1),
    row("CTCGreedyDecoder", inputs=LOGITS, sequence_length=np.int32([0, 0, 0])),
    row("CTCGreedyDecoder", **SCORES, blank_index=5).fails(),
    row("CTCGreedyDecoder", inputs=LOGITS, sequence_length=np.int32([7, 1, 1])).fails(),
    *[row("CTCBeamSearchDecoder", **SCORES, beam_width=n, top_paths=min(n, 3)) for n in (1, 3, 7, 40)],
    row("CTCBeamSearchDecoder", **SCORES, beam_width=4, top_paths=2, merge_repeated=False),
    row("CTCBeamSearchDecoder", **SCORES, beam_width=2, top_paths=3).fails(),
)
