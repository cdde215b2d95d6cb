"""Context parallelism: the ranks of `cp_group` share the weights and split each row's tokens.

Rank r of n has tokens r, r + n, r + 2n and so on, which is its *stripe*. Every rank thus has the
same share of each document, so attention's load is even for any packing or window, and no shape
depends on the batch's values. Tensor parallelism then treats a stripe as it would a whole row.

    api.py        `context_parallel`, which tells a model's layers of the group
    stripes.py    taking a stripe, joining stripes, and a stripe's place in a dropout mask
    layout.py     the `TokenLayout` of a stripe
    attention.py  attention's core, which all-gathers the keys and values
    sdpa.py       how that core runs on torch's SDPA kernels where a row has no mask
    replicas.py   the reduction of the weights' gradients, and the checks across the group
"""
