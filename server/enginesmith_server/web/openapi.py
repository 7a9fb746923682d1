"""The OpenAPI description, with the errors and the token as the gateway really has them."""

from __future__ import annotations

from typing import Any

from fastapi import FastAPI

from enginesmith_server.web.problems import MEDIA_TYPE
from enginesmith_shared.protocol.rest import Problem

_PROBLEM = {
    "description": "An RFC 9457 problem. Programs match on its `code`.",
    "content": {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}},
}


class DescribedApp(FastAPI):
    def openapi(self) -> dict[str, Any]:
        description = super().openapi()
        schemas = description["components"]["schemas"]
        schemas["Problem"] = Problem.model_json_schema()
        for unused in ("HTTPValidationError", "ValidationError"):
            schemas.pop(unused, None)
        for path in description["paths"].values():
            for operation in path.values():
                operation["responses"].pop("422", None)
                operation["responses"]["default"] = _PROBLEM
        description["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        description["security"] = [{"token": []}, {}]
        description["servers"] = [{"url": "."}]  # relative to this description, so right under any proxy's prefix
        return description
