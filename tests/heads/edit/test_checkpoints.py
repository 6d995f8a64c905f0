"""An edit and activation checkpointing: the gradients are right, or backward is refused."""

import pytest
from heads import tiny
from torch.testing import assert_close

import headwise


@pytest.mark.parametrize("reentrant", [False, True])
def test_both_passes_must_be_inside_the_block(reentrant):
    model, ids = headwise.accelerate(tiny.build("llama")).train(), tiny.ids(1, 6)

    def edit():
        return headwise.edit(model, lambda _, z: z + 1)

    def forward():
        return model(ids, labels=ids, use_cache=False).loss

    def backward(loss):
        model.zero_grad()
        loss.backward()
        return model.model.embed_tokens.weight.grad

    with edit():
        loss = forward()
    expected = backward(loss)  # without checkpoints, the graph holds the edit

    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    unedited = forward()
    with edit():
        assert_close(backward(forward()), expected)
        loss = forward()
    with pytest.raises(RuntimeError, match="inside the same `with` block"):
        backward(loss)
    with pytest.raises(RuntimeError, match="inside the same `with` block"), edit():
        backward(unedited)
