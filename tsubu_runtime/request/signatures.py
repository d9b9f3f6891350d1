"""Refuses a call that doesn't fit its signature as tsubu refuses any other bad argument, and hints at the right one."""

import difflib
import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

from tsubu_runtime.errors import RequestError

_OTHER_NAMES = {  # those of the commands, of OpenAI's API and of Diffusers
    "steps": "num_inference_steps",
    "cfg": "guidance_scale",
    "cfg_scale": "guidance_scale",
    "guidance": "guidance_scale",
    "n": "num_images_per_prompt",
    "count": "num_images_per_prompt",
    "batch_size": "num_images_per_prompt",
    "size": "width",
    "crop_top": "crops_coords_top_left",
    "crop_left": "crops_coords_top_left",
    "generator": "seed",
    "scheduler": "sampler",
    "callback_on_step_end": "callback",
    "mask": "mask_image",
    "init_image": "image",
    "denoising_strength": "strength",
    "device": "backend",
    "engines": "bundle",
}


def refuses_other_arguments[Method: Callable[..., Any]](method: Method) -> Method:
    signature = inspect.signature(method)
    _, *names = signature.parameters
    usage = "give a prompt, perhaps a negative one, and the rest by name"
    if "prompt" not in names:
        usage = f"the arguments are {', '.join(names)}"

    def check(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if unknown := [name for name in keywords if name not in names]:
            raise RequestError(f"there is no argument {unknown[0][:40]!r}; {_hint(unknown[0][:40], names)}")
        try:
            signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise RequestError(f"{error}; {usage}") from None

    def call(*arguments: Any, **keywords: Any) -> Any:
        check(arguments, keywords)
        return method(*arguments, **keywords)

    async def call_async(*arguments: Any, **keywords: Any) -> Any:
        return await call(*arguments, **keywords)

    return cast(Method, functools.wraps(method)(call_async if inspect.iscoroutinefunction(method) else call))


def require_callback(name: str, function: Any, *takes: str) -> None:
    """None, or a function that can be called with one value for each of `takes`."""
    if function is None:
        return
    if inspect.iscoroutinefunction(function):
        raise RequestError(f"{name} is never awaited; pass a plain function, which may put to a queue", name)
    try:
        inspect.signature(function, follow_wrapped=False).bind(*takes)
    except ValueError:  # a built-in that doesn't tell
        return
    except TypeError:
        raise RequestError(
            f"{name} must be a function that can be called as {name}({', '.join(takes)})", name
        ) from None


def _hint(wrong: str, names: list[str]) -> str:
    spellings = {name: name for name in names} | {other: name for other, name in _OTHER_NAMES.items() if name in names}
    if close := difflib.get_close_matches(wrong.lower(), spellings, n=1, cutoff=0.7):
        return f"did you mean {spellings[close[0]]}?"
    return f"choose from {', '.join(names)}"
