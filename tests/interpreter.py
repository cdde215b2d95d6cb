"""Spares Triton's interpreter work that changes no result, which is about half of its time."""

import dataclasses
import functools

import triton.runtime.interpreter as interpreter


def speed_up():
    # It computes whether each integer sum overflows, but looks at the answer only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # At each call of a device function, it patches the language anew for that function's module.
    # Once in each launch is enough.
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    scopes = {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_language(function)
        return scopes[function.__module__]

    @functools.wraps(launch)
    def launch_afresh(*args, **kwargs):
        scopes.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
