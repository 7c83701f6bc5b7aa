"""Checks models of one layer, which `benchmarks.operator_cases.layer` makes, against onnxruntime."""

from tests.answers import assert_close, onnxruntime_outputs


def with_free_axes(model):
    for x in model.graph.input:
        for axis, size in enumerate(x.type.tensor_type.shape.dim):
            size.dim_param = f"{x.name}_{axis}"
    return model


def check(load, case, tolerance=1e-5, *, free=False):
    """Gives the plan, in which nothing may have fallen to the host."""
    model, feeds = case
    expected = onnxruntime_outputs(model, feeds)
    runner = load(with_free_axes(model) if free else model)
    assert_close(runner.run(feeds), expected, tolerance)
    plan = runner.plan(feeds)
    assert load.kind == "host" or plan.host_layers == ()
    return plan


def operations(load, case):
    """The arithmetic of one run, as the profiler counts it."""
    model, feeds = case
    return sum(step.operations for step in load(model).profile(feeds).steps)
