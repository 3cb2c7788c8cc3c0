"""The list of models, and each one. Under `/v1` both protocols have these paths, so answers have the keys of both."""

from typing import Any

from fastapi import APIRouter

from slipway.chat.protocol import DEFAULT_MODEL
from slipway_predictor.http.service import Service


def model_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/models")

    def described(name: str) -> dict[str, Any]:
        openai = {"id": name, "object": "model", "created": service.started, "owned_by": "slipway"}
        return openai | {"name": name, "ready": True, "abilities": service.model.abilities.model_dump()}

    @router.get("")
    async def list_models() -> dict[str, Any]:
        names = dict.fromkeys([*service.names, DEFAULT_MODEL])
        return {"models": service.names, "object": "list", "data": list(map(described, names))}

    @router.get("/{name}")
    async def model(name: str) -> dict[str, Any]:
        service.require(name)
        return described(name)

    return router
