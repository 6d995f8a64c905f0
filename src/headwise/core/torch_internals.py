"""The one file that names torch's private API, so that a new torch can break no other.

It never imports torch. Until the caller has, nothing is traced and nothing is a tensor.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import takewhile
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def why_unreadable(*tensors: Any, through_op: bool = False) -> str | None:
    """Why a kernel cannot read these tensors in place, or None. What is no tensor is ignored.

    With `through_op`, why it cannot even through our custom op, which a tracer records and to
    which torch hands real values. Dtypes, autocast and gradients are the caller's to check, and
    `arrays.checked_address` refuses a tensor whose memory is missing.
    """
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    if not through_op and is_intercepting():
        return "torch is tracing or transforming the call"
    tensor, strided = torch.Tensor, torch.strided
    for x in tensors:
        if type(x) is not tensor and type(x) is not torch.nn.Parameter:
            if not isinstance(x, tensor):
                continue
            if not (x.is_nested or (through_op and is_stand_in(x))):
                return f"a tensor subclass, {type(x).__name__}"
        if x.is_nested:
            return "nested tensors"
        if not (x.is_cpu or x.is_cuda):
            return f"tensors on {x.device.type}"
        if x.layout is not strided:
            return "sparse tensors"
        if not through_op and x.is_neg():
            return "a lazily negated tensor"
    return None


# What torch is doing with the current call. Other files take these from `tracing`.


def is_intercepting() -> bool:
    """Whether torch must see each operator: under any tracer, transform or dispatch mode."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    if torch.compiler.is_compiling():
        return True
    private = torch._C
    return bool(
        private._len_torch_dispatch_stack()
        or private._is_tracing()
        or private._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or (private._is_torch_function_mode_enabled() and is_example_tracing())  # pre_dispatch
    )


def is_compiling_or_exporting() -> bool:
    """Under torch.compile or torch.export."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_compiling()


def is_dynamo_tracing() -> bool:
    """Under torch.compile or a strict export, where Python's bytecode is traced."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def is_jit_tracing() -> bool:
    """Under torch.jit.trace, where a tensor's sizes are tensors too."""
    torch = sys.modules.get("torch")
    return torch is not None and not is_dynamo_tracing() and torch._C._is_tracing()


def is_example_tracing() -> bool:
    """Under torch.jit.trace, make_fx or a non-strict export.

    Unlike Dynamo, these have no graph breaks and never retrace: whatever Python decides for the
    example is replayed for every input.
    """
    if "torch" not in sys.modules or is_dynamo_tracing():
        return False
    fx = sys.modules.get("torch.fx.experimental.proxy_tensor")  # slow to import
    return is_jit_tracing() or (fx is not None and fx.get_proxy_mode() is not None)


def is_transforming() -> bool:
    """Under torch.func, or with dual tensors in use."""
    torch = sys.modules.get("torch")
    return torch is not None and (is_in_torch_func() or _is_in_dual_level())


# The functions below need torch to be imported.


def _torch() -> Any:
    return sys.modules["torch"]


def is_exporting() -> bool:
    """In torch 2.9, Dynamo takes the public is_exporting() for True whatever it compiles."""
    return _torch().compiler._is_exporting_flag


def is_in_torch_compile() -> bool:
    """Also while its backend traces the graph that Dynamo has made."""
    return _torch()._guards.CompileContext.try_get() is not None


def is_in_function_forward() -> bool:
    """In the forward of an autograd.Function, where a reentrant checkpoint runs its block."""
    torch = _torch()
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def saved_tensors_hooks() -> Any:
    """The innermost pair, or None. A checkpoint that is not reentrant sets its own."""
    return _torch()._C._autograd._top_saved_tensors_default_hooks(True)


def has_unbacked(*tensors: Any) -> bool:
    """Whether a tracer knows no value for a size of these, so that Python cannot branch on it."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    sizes = [n for x in tensors for n in x.shape]
    return not all([guard_or_false(n == 1) or guard_or_false(n != 1) for n in sizes])  # noqa: C419


def is_in_torch_func() -> bool:
    return _torch()._C._are_functorch_transforms_active()


def is_in_forward_mode() -> bool:
    """Whether tangents are being carried along."""
    return _is_in_dual_level() and _torch()._C._is_fwd_grad_enabled()


def _is_in_dual_level() -> bool:
    return _torch().autograd.forward_ad._current_level >= 0


def is_in_fake_or_proxy_mode() -> bool:
    private = _torch()._C
    keys = private._TorchDispatchModeKey.FAKE, private._TorchDispatchModeKey.PROXY
    return any(private._get_dispatch_mode(key) is not None for key in keys)


def is_in_backward() -> bool:
    return bool(_torch()._C._current_graph_task_id() != -1)


def flop_counters() -> list[Any]:
    """The FlopCounterModes, from the innermost dispatch mode to the first of another kind."""
    if is_dynamo_tracing() or not _torch()._C._len_torch_dispatch_stack():
        return []
    modes = reversed(_torch().utils._python_dispatch._get_current_dispatch_mode_stack())
    counting = takewhile(lambda mode: type(mode).__module__ == "torch.utils.flop_counter", modes)
    return [mode.counter for mode in counting]


def add_flops(counter: Any, operator: Any, flops: int) -> None:
    for module in set(counter.mod_tracker.parents):
        counter.flop_counts[module][operator] += flops


def outside_innermost_dispatch_mode() -> AbstractContextManager[Any]:
    return _torch().utils._python_dispatch._pop_mode_temporarily()


def has_function_mode() -> bool:
    """Whether a TorchFunctionMode is active, as `with torch.device(...)` is."""
    return _torch()._C._is_torch_function_mode_enabled()


def innermost_function_mode() -> Any:
    return _torch().overrides._get_current_function_mode()


def may_set_saved_tensors_hooks() -> bool:
    """torch.func.grad, for one, forbids them."""
    return _torch()._C._autograd._saved_tensors_hooks_is_enabled()


def outside_torch_func() -> AbstractContextManager[None]:
    """Tensors made in this block are plain ones, whichever transform is active."""
    return _torch()._C._DisableFuncTorch()


# Tensors


def is_fake(x: Any) -> bool:
    return isinstance(x, _torch()._subclasses.FakeTensor)


def is_stand_in(x: Any) -> bool:
    """Whether this is one of the subclasses that a tracer passes in place of a plain tensor."""
    subclasses = _torch()._subclasses
    return type(x) in (subclasses.FakeTensor, subclasses.functional_tensor.FunctionalTensor)


def functional_tensor_mode() -> Any:
    return _torch()._subclasses.functional_tensor.FunctionalTensorMode


def is_zero_tensor(x: Any) -> bool:
    """Autograd's gradient for sgn and the like, which has no storage."""
    return x._is_zerotensor()


def without_torch_func_wrappers(x: Any) -> Any:
    functorch = _torch()._C._functorch
    while functorch.is_functorch_wrapped_tensor(x):
        x = functorch.get_unwrapped(x)
    return x


def is_legacy_batched(x: Any) -> bool:
    """Whether `vectorize=True` or `is_grads_batched=True` has batched it. No vmap rule sees it."""
    torch = _torch()
    return isinstance(x, torch.Tensor) and torch._C._functorch.is_legacy_batchedtensor(x)


def remove_legacy_batch(x: Any) -> Any:
    """A plain tensor, with the batch as its first axis."""
    return _torch()._remove_batch_dim(x, _legacy_batch_level(), 0, 0)


def add_legacy_batch(x: Any) -> Any:
    return _torch()._add_batch_dim(x, 0, _legacy_batch_level())


def _legacy_batch_level() -> int:
    _torch()._C._vmapmode_increment_nesting()
    return _torch()._C._vmapmode_decrement_nesting()


def assert_in_graph(condition: Any, message: str) -> None:
    """Check a boolean tensor of one element without reading it in Python."""
    _torch()._assert_async(condition, message)


def nested_sizes(x: Any) -> Any:
    """(sequences, axes): the shape of each tensor in a strided nested one."""
    return x._nested_tensor_size()


def nested_from_list(tensors: Sequence[Any]) -> Any:
    return _torch()._nested_tensor_from_tensor_list(list(tensors))


def without_subclass_overrides() -> AbstractContextManager[None]:
    return _torch()._C.DisableTorchFunctionSubclass()


def storageless(subclass: type, shape: Sequence[int], strides: Sequence[int], **kwargs: Any) -> Any:
    """An instance of a tensor subclass that has no memory."""
    return _torch().Tensor._make_wrapper_subclass(subclass, shape, strides, **kwargs)


def map_instances(kind: type, change: Callable[[Any], Any], tree: Any) -> Any:
    """Nested tuples, lists and dicts, with each instance of `kind` changed."""
    return _torch().utils._pytree.tree_map_only(kind, change, tree)


# Modules


# The attributes in which a module keeps its parts and parameters, and its forward hooks.
MODULE_CONTENTS = "_modules", "_parameters"
MODULE_HOOKS = "_forward_hooks", "_forward_pre_hooks"


def is_stale_view(x: Any) -> bool:
    """Whether the tensor that this is a view of has since been given other `.data`."""
    if is_intercepting() or x._base is None or why_unreadable(x):
        return False
    return x.untyped_storage()._cdata != x._base.untyped_storage()._cdata


def has_child(module: Any, name: str) -> bool:
    return name in module._modules


def is_compiled(module: Any) -> bool:
    """By `module.compile()`."""
    return module._compiled_call_impl is not None


def has_forward_hooks(module: Any) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_global_forward_hooks() -> bool:
    every_module = _torch().nn.modules.module
    return bool(every_module._global_forward_hooks or every_module._global_forward_pre_hooks)


def forward_hooks(module: Any) -> list[Callable[..., Any]]:
    """Those that run before `forward`, and those that run after it."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def forward_hook_tables(module: Any) -> list[Any]:
    """The ordered dicts in which registering either kind of hook makes an entry, by its id."""
    return [module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs, module._forward_hooks]


def remove_forward_hook(module: Any, hook: Callable[..., Any]) -> None:
    """Without its handle, which a copy or a pickle of the module does not have."""
    for hooks in module._forward_pre_hooks, module._forward_hooks:
        for key in [key for key, registered in hooks.items() if registered is hook]:
            del hooks[key]


def with_own_hooks(state: dict[str, Any]) -> dict[str, Any]:
    """A module's attributes, for a second module whose hooks can be removed apart."""
    names = "_forward_pre_hooks", "_forward_hooks"
    return state | {name: state[name].copy() for name in names if name in state}


def is_parametrized(module: Any) -> bool:
    """As torch's public function, which is ten times slower for a module that is not."""
    return "parametrizations" in module._modules


# SDPA and the dispatcher


def builtin_sdpa() -> Callable[..., Any]:
    """F.scaled_dot_product_attention, even if someone has replaced that name."""
    return _torch()._C._nn.scaled_dot_product_attention


def composite_sdpa() -> Callable[..., Any]:
    """torch's own SDPA, past any kernel that overrides it in the dispatcher."""
    torch = _torch()
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    return partial(torch.ops.aten.scaled_dot_product_attention.default._op_dk, composite)


def is_math_sdpa_chosen() -> bool:
    """Whether `sdpa_kernel` has turned the flash backend off, and left the math one on."""
    private = _torch()._C
    return not private._get_flash_sdp_enabled() and private._get_math_sdp_enabled()


def has_amx(dtype: Any) -> bool:
    """Whether this CPU has Intel's matrix unit for a 16-bit dtype, which torch's SDPA uses."""
    cpu = _torch().cpu
    return (
        cpu._is_amx_fp16_supported() if dtype is _torch().float16 else cpu._is_amx_tile_supported()
    )


def destroy_library(library: Any) -> None:
    """Remove all that a torch.library.Library has registered."""
    library._destroy()


# Dynamo


def runs_while_compiling(function: Function) -> Function:
    """Dynamo calls it, and traces nothing. As `assume_constant_result`, which imports Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_dynamo_imported() -> bool:
    return "torch._dynamo" in sys.modules


def call_allowing_side_effects(function: Callable[..., Any], *args: Any) -> Any:
    """For Dynamo, which otherwise refuses a side effect inside a checkpoint."""
    utils = _torch()._dynamo.utils
    return utils._disable_side_effect_safety_checks_for_current_subtracer(function, *args)


def forget_compiled() -> None:
    """Drop what tracers remember of SDPA's kernel and of each function's code."""
    torch = _torch()
    torch.ops.aten.scaled_dot_product_attention.default._dispatch_cache.clear()
    if is_dynamo_imported():
        torch._dynamo.reset_code_caches()
        torch._dynamo.variables.functions._spec_cache.clear()  # each function's parameters


GRAPH_CACHE = "torch._inductor.codecache"


def graph_cache_key_class() -> type:
    """All attributes of an instance go into the key of a compiled graph on disk."""
    return sys.modules[GRAPH_CACHE].FxGraphHashDetails
