"""Blocks that overlap, on one thread or several, and copies that are made inside one."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
import transformers
from heads import tiny
from torch.testing import assert_close

import headwise

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
IDS = tiny.ids(1, 6)


@torch.no_grad()
def test_leaving_the_first_edit_keeps_the_second():
    model = tiny.build("llama")
    before = tiny.state(model)
    with headwise.ablate(model, "1.1"):
        expected = model(IDS).logits
    with ExitStack() as first:
        first.enter_context(headwise.ablate(model, "0.0"))
        with headwise.ablate(model, "1.1"):
            first.close()
            assert_close(model(IDS).logits, expected)
    assert tiny.state(model) == before


def survey(model):
    return [layer.weights() for layer in headwise.survey(model, input_ids=IDS, generate=2).layers]


def attribute(model):
    inputs = {"input_ids": IDS}
    return headwise.attribute(model, lambda out: out.logits.mean(), inputs, method="gradient")


@pytest.mark.parametrize("use", [survey, attribute])
def test_the_first_thread_leaves_while_the_second_is_in_its_pass(use):
    model = tiny.build("gpt2").train()  # dropout would show
    expected, verbosity = use(model), transformers.logging.get_verbosity()
    first_is_in, second_is_in, first_has_left = (threading.Event() for _ in range(3))
    main = threading.current_thread()

    def meet(*_):
        if threading.current_thread() is main:
            second_is_in.set()
            assert first_has_left.wait(60)
        else:
            first_is_in.set()
            assert second_is_in.wait(60)

    model.transformer.h[0].register_forward_hook(meet)
    before, config = tiny.state(model), model.generation_config
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(use, model)
        first.add_done_callback(lambda _: first_has_left.set())
        assert first_is_in.wait(60)
        assert_close([use(model), first.result()], [expected] * 2, **CLOSE)
    assert tiny.state(model) == before and model.generation_config is config
    assert transformers.logging.get_verbosity() == verbosity


def users_hook(module, args, output):
    module.was_called = True


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@torch.no_grad()
def test_a_copy_made_inside_a_block_has_only_the_users_hooks(duplicate):
    model = tiny.build("llama")
    expected = model(IDS).logits
    model.register_forward_hook(users_hook)
    with headwise.ablate(model, "0.0"), headwise.observe(model, [0]):
        clone = duplicate(model)
        assert_close(clone(IDS).logits, expected, **CLOSE)
    for module in clone.modules():
        assert not module._forward_pre_hooks and not module._forward_pre_hooks_with_kwargs
    assert [hook for x in clone.modules() for hook in x._forward_hooks.values()] == [users_hook]
    assert clone.was_called and not vars(model._forward_hooks)
