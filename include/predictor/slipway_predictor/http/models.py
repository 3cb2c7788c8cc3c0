"""The list of models, and each one."""

from typing import Any

from fastapi import APIRouter, Request

from slipway.chat.protocol import DEFAULT_MODEL, described_model, listed_models
from slipway_predictor.http.service import Service


def model_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/models")

    def described(name: str) -> dict[str, Any]:
        return described_model(name, service.started, service.model.abilities.model_dump())

    @router.get("")
    async def list_models() -> dict[str, Any]:
        names = dict.fromkeys([*service.names, DEFAULT_MODEL])
        return listed_models(list(map(described, names)))

    @router.get("/{name}")
    async def model(name: str, request: Request) -> dict[str, Any]:
        service.require(request, name)
        return described(name)

    return router
