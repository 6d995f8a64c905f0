"""The mistakes that `check` can name."""

# A mistake's name: (what goes wrong, the fix).
MISTAKES = {
    "split_without_transpose": (
        "The split into heads reshapes without the transpose, so a head does not get its own "
        "columns of every token.",
        "Reshape to (batch, n, heads, d), then swap axes 1 and 2 to get (batch, heads, n, d).",
    ),
    "merge_without_transpose": (
        "The merge of the heads reshapes without the transpose, so a token's row is filled with "
        "other tokens' results.",
        "Swap axes 1 and 2 back to (batch, n, heads, d), then reshape to (batch, n, heads * d).",
    ),
    "heads_interleaved": (
        "A head is given every n-th column, where it should have a run of neighbouring columns.",
        "Put the heads before the head size, in the split and in the merge: (batch, n, heads, d).",
    ),
    "heads_not_split": (
        "The heads are never split, so one softmax serves all the columns.",
        "Reshape q, k and v to (batch, n, heads, d), and swap axes 1 and 2.",
    ),
    "heads_tokens_swapped": (
        "The axes of the heads and of the tokens are confused, so heads attend to one another.",
        "Swap axes 1 and 2 where needed: q @ k.T must be (batch, heads, n_q, n_k).",
    ),
    "heads_before_batch": (
        "The folded axis runs head by head, where it should run batch entry by batch entry.",
        "Fold (batch, heads, n, d) into (batch * heads, n, d), with the batch outermost. "
        "Repeat a mask to match with repeat_interleave or np.repeat.",
    ),
    "softmax_wrong_axis": (
        "The softmax runs along the wrong axis, so a query's weights do not add up to 1.",
        "Normalise along the keys, the last axis: axis=-1, with keepdims=True in the sum.",
    ),
    "softmax_overflow": (
        "The softmax overflows: it is right for small scores, and not finite for large ones.",
        "Before exp, subtract each row's own largest score: s - s.max(axis=-1, keepdims=True).",
    ),
    "softmax_twice": (
        "The softmax is applied twice, which flattens the weights.",
        "Apply it once, to the scaled and masked scores.",
    ),
    "no_softmax": (
        "The scores weight the values directly, with no softmax.",
        "Apply the softmax along the last axis before multiplying by V.",
    ),
    "no_scale": (
        "The scores are not scaled.",
        "Divide q @ k.T by sqrt(d_k), where d_k is the size of one head.",
    ),
    "scale_by_d_model": (
        "The scores are divided by sqrt(d_model), the width of all the heads together.",
        "Divide by sqrt(d_k), the size of one head: d_model // n_heads.",
    ),
    "wrong_scale": (
        "The scores are scaled by the wrong power of d_k, or by another axis's size.",
        "Divide by sqrt(d_k), where d_k is q.shape[-1] after the split into heads.",
    ),
    "scale_after_softmax": (
        "The division by sqrt(d_k) comes after the softmax, so the weights do not add up to 1.",
        "Divide the scores, before the softmax.",
    ),
    "keys_reshaped": (
        "K is reshaped where it should be transposed, which mixes the numbers of different keys.",
        "Swap its last two axes: k.swapaxes(-1, -2).",
    ),
    "values_not_weighted": (
        "The values are added up without their weights, as when an einsum's letters do not match.",
        "Give the weights' last axis and the values' tokens one letter: 'qk,kd->qd'.",
    ),
    "attention_transposed": (
        "The attention weights are transposed before they multiply V.",
        "Multiply them as they are, with a row for each query: weights @ v.",
    ),
    "wrong_input": (
        "The keys or the values are computed from another argument than their own.",
        "Compute Q from the queries, K from the keys and V from the values.",
    ),
    "keys_values_swapped": (
        "K and V are swapped: the scores come from the values, and the weights mix the keys.",
        "Take the scores from q and k, and multiply the weights by v.",
    ),
    "queries_keys_swapped": (
        "Q and K are swapped, so the scores are transposed.",
        "Compute q @ k.T, which has a row for each query.",
    ),
    "input_sliced": (
        "The input is sliced per head, so each head reads only a part of each token.",
        "Project the whole of x first, and slice the result: (x @ w_q)[..., h*d:(h+1)*d].",
    ),
    "projection_reused": (
        "One matrix is used in several places: for more than one of Q, K and V, or for every head.",
        "Give Q, K and V a matrix each, and give each head its own.",
    ),
    "no_output_projection": (
        "W_o is left out: the merged heads are returned as they are.",
        "Multiply the merged heads by w_o.",
    ),
    "weights_transposed": (
        "Some or all of the matrices are used transposed.",
        "Write x @ w for matrices that are (in, out), and x @ w.T for (out, in), as in a Linear.",
    ),
    "random_in_eval": (
        "Two calls in eval mode give different results, as when dropout stays on.",
        "Use an nn.Dropout made in __init__, or pass training=self.training to F.dropout, or "
        "dropout_p=0 unless self.training.",
    ),
    "mask_inverted": (
        "The mask is inverted: it hides the keys that should be visible.",
        "Negate it. where(mask, scores, -inf) keeps a key where the mask is True, and "
        "masked_fill(mask, -inf) hides it.",
    ),
    "mask_wrong_sign": (
        "The mask raises scores by a huge number. In float32, that rounds the scores away.",
        "Lower the hidden scores, with -1e9 or -inf, and leave the visible ones as they are.",
    ),
    "mask_wrong_axis": (
        "The mask runs along the queries, where it should run along the keys.",
        "Line it up with the scores' last axis: a padding mask becomes mask[:, None, None, :].",
    ),
    "mask_after_softmax": (
        "The mask is applied after the softmax, so hidden keys have already taken their share.",
        "Set the hidden scores to -inf before the softmax.",
    ),
    "mask_off_by_one": (
        "The mask is off by one position.",
        "Under a causal mask, query i sees keys 0 to i, itself included: tril with diagonal 0. "
        "Use a given mask unshifted.",
    ),
    "mask_not_minus_infinity": (
        "The mask gives hidden keys a score that is not low enough, such as 0 or -20, so they "
        "still get weight.",
        "Set the hidden scores to -inf, or to -1e9. Only the differences between scores count, "
        "and a visible key's score can be far below 0 too.",
    ),
    "mask_ignored": (
        "The mask has no effect.",
        "Assign the result, before the softmax: scores = scores.masked_fill(...), or where(...).",
    ),
}
