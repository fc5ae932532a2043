"""Run the pipeline without the augmenter."""


async def run_pipeline(runtime, ask, options):
    return await runtime.pipeline.select(ask, await runtime.pipeline.resolve_options(options))
