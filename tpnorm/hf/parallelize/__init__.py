"""`parallelize`: tensor and sequence parallelism for a transformers model, which keeps its code.

Between sublayers the model computes with `SplitTensor`s. They have the whole shape, hold one rank's
tokens, and gather themselves for any operation that has no rule. So code that tpnorm has never seen
is right by construction, and at worst runs on every rank. Only two things need proof: that a
sublayer can be cut by heads or features, and that a fused op computes what a module does. Both are
tried on a twin of the model before anything changes.

| Decides | |
|---|---|
| `twin.py` | A copy of the model with random weights and next to no memory |
| `plan.py` | Runs the twin, and collects what the next four find |
| `trace.py` | Which linears and parameters lie between a sublayer's input and its last linear |
| `cuts.py` | The ways in which those might be cut |
| `rehearsal.py` | Plays each rank in turn, and compares with the original |
| `formulas.py` | Recognises norms, gated MLPs, experts and RoPE |

| Runs | |
|---|---|
| `api.py`, `install.py` | Checks the arguments, and applies the plan |
| `split_tensor.py`, `rules.py` | `SplitTensor`, and the operations that leave it split |
| `parameters.py` | Shards the parameters, and gives a running model what it should compute with |
| `calls.py` | What happens as a call enters and leaves the model |
| `sublayers.py`, `linears.py` | The forwards of split sublayers and their linears |
| `fusions.py`, `experts.py`, `rope.py`, `loss.py` | What takes the place of recognised code |
| `packing.py` | Refuses packed documents that the model would mix |
| `lora.py` | PEFT's adapters |
"""
