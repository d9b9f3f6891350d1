"""The HTTP service: OpenAI's images API in front of a `Batcher`. Needs the `serve` extra."""
