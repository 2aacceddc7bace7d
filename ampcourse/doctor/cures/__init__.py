"""Keep the calls of a model that did harm, and `search` for the layers that need fp32."""
