"""Pushes, from the client through the routes to a real S3 under the shipped policies."""

import hashlib
import json
import os
import uuid
from contextlib import closing

import httpx
import pytest
import torch

from slipway.client import ApiError, SlipwayError
from slipway.client.pushing import Pusher
from slipway.hub.repo import FolderRepo
from slipway.provider.hooks import PlatformHook
from slipway.provider.pushes import delete_unneeded_pushes
from slipway.storage.pushes import PART_BYTES, OfferedFile, PushState
from slipway.storage.s3_repo import S3Repo
from tests.support.adapters import save_adapter
from tests.support.commands import run, slipway_json
from tests.support.ledger import admit, change_endpoint, clean_up, deploy, withdraw
from tests.support.models import edit_weights
from tests.support.repos import contents, quantized

BUCKET = "slipway-models"


@pytest.fixture
def user():
    return f"user-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def client(site, user):
    with site.client_as(user) as made:
        yield made


@pytest.fixture
def sent(monkeypatch):
    """The file and number of each part that has arrived."""
    parts, send = [], Pusher._send

    def noting(self, http, part):
        send(self, http, part)
        parts.append((part.file, part.number))
        return part

    monkeypatch.setattr(Pusher, "_send", noting)
    return parts


def offer(client, data, name="raw"):
    file = {"size": len(data), "parts": [hashlib.sha256(data).hexdigest()]}
    body = {"name": name, "files": {"config.json": file}}
    return PushState.model_validate(client.session.call("POST", "/slipway/api/pushes", json=body))


def keys_in(minio):
    uploads = minio.s3.list_multipart_uploads(Bucket=BUCKET).get("Uploads", ())
    stored = minio.s3.list_objects_v2(Bucket=BUCKET).get("Contents", ())
    return {each["Key"] for each in (*uploads, *stored) if "/pushes/" in each["Key"]}


def age(site, user, interval):
    site.sql("UPDATE slipway_pushes SET needed_at = now() - %s::interval WHERE owner = %s", [interval, user])
    delete_unneeded_pushes(PlatformHook())


def test_a_trainers_folder_gives_the_same_build_without_its_optimizer_and_checkpoints(
    site, user, repo, minio, tmp_path
):
    clean = contents(quantized(repo, tmp_path / "from-folder"))
    (repo / "checkpoint-500").mkdir()
    for name in ("optimizer.pt", "training_args.bin", "rng_state.pth", "checkpoint-500/model.safetensors", ".env"):
        (repo / name).write_text("not for a build")
    code, printed = slipway_json("push", repo, env=site.env_as(user))
    assert (code, list(printed)) == (0, ["model_repo"])
    (copy := tmp_path / "copy").mkdir()
    with closing(S3Repo(printed["model_repo"], "main", minio.s3)) as pushed:
        for name, file in pushed.files.items():
            (copy / name).write_bytes(data := pushed.read(name, 0, file.size))
            assert data == (repo / name).read_bytes() != b"not for a build"
    built = contents(quantized(copy, tmp_path / "from-push"))
    assert built | {"manifest.json": None} == clean | {"manifest.json": None}  # That names the source.


def test_nothing_is_sent_twice_by_one_owner_and_another_owner_sends_it_all(site, client, repo, sent):
    first = client.push(repo)
    everything = sorted(sent)
    sent.clear()
    assert (client.push(repo), sent) == (first, [])
    (repo / "generation_config.json").write_text('{"temperature": 0.5}')
    assert (client.push(repo) != first, sent) == (True, [("generation_config.json", 1)])
    sent.clear()
    with site.client_as("someone-else") as other:
        other.push(repo)
    assert sorted(sent) == everything


def test_a_push_that_was_cut_off_sends_only_the_parts_that_had_not_arrived(client, repo, sent, monkeypatch):
    edit_weights(repo, lambda tensors: tensors.update(unused=torch.rand(PART_BYTES * 5 // 8)))
    send = Pusher._send

    def all_but_one(self, http, part):
        if (part.file, part.number) == ("model.safetensors", 2):
            raise KeyboardInterrupt
        return send(self, http, part)

    monkeypatch.setattr(Pusher, "_send", all_but_one)
    with pytest.raises(KeyboardInterrupt):
        client.push(repo)
    monkeypatch.setattr(Pusher, "_send", send)
    assert [each.is_complete for each in client.pushes()] == [False]
    before = set(sent)
    sent.clear()
    client.push(repo)
    assert (bool(before), before & set(sent), ("model.safetensors", 2) in sent) == (True, set(), True)
    assert {number for name, number in {*before, *sent} if name == "model.safetensors"} == {1, 2, 3}


def test_a_signed_address_takes_only_its_own_bytes_at_its_own_key_and_only_until_the_push_is_complete(client, minio):
    [part] = offer(client, data := b"what was checked").parts
    other, url = b"something other!", httpx.URL(part.url)
    [forged] = offer(client, other, "other").parts
    for address, body, headers in (
        (url, other, part.headers),
        (url, other, forged.headers),
        (url, other, {}),
        (url, data * 1000, part.headers),
        (url.copy_with(path=f"/{BUCKET}/slipway/specs/x"), data, part.headers),
        (url.copy_with(path=httpx.URL(forged.url).path), data, part.headers),
        (url.copy_remove_param("uploadId").copy_remove_param("partNumber"), data, part.headers),
    ):
        assert httpx.put(address, content=body, headers=headers).status_code in (400, 403)
    assert offer(client, data).model_repo is None
    httpx.put(url, content=data, headers=part.headers).raise_for_status()
    address = offer(client, data).model_repo
    assert httpx.put(url, content=data, headers=part.headers).status_code == 404
    assert httpx.get(url).is_error
    assert S3Repo(address, "main", minio.s3).read_small("config.json") == data


def test_a_file_that_changes_after_its_check_is_refused(client, repo):
    def change(doing, done, whole):
        if (doing, done) == ("reading", whole):
            with (repo / "model.safetensors").open("r+b") as file:
                file.seek(-4, os.SEEK_END)
                file.write(b"else")

    with pytest.raises(SlipwayError, match=r"model\.safetensors .* was changed after it was checked"):
        client.push(repo, on_progress=change)


def test_unfinished_pushes_count_against_the_limit_until_they_are_removed(client, minio, monkeypatch):
    monkeypatch.setenv("SLIPWAY_PUSH_LIMIT_GB", "1e-6")
    before = keys_in(minio)
    [part] = offer(client, b"a" * 600, "first").parts
    with pytest.raises(ApiError, match=r"needs 600 B, and .* has used 600 B of 1\.0 kB"):
        offer(client, b"b" * 600)
    assert len(client.remove_pushes("first")) == 1
    assert httpx.put(part.url, content=b"a" * 600, headers=part.headers).status_code == 404
    assert keys_in(minio) == before
    assert offer(client, b"b" * 600).parts


def test_a_file_must_have_one_digest_for_each_part():
    with pytest.raises(ValueError, match="one digest for each 16 MiB"):
        OfferedFile(size=1, parts=["0" * 64] * 2)


def test_only_its_owner_may_submit_see_or_remove_it(site, client, user, repo):
    conf = {"model_repo": client.push(repo), "max_input_tokens": 96, "max_output_tokens": 8}
    assert client.preflight(conf).ok
    with site.client_as("eve") as eve:
        for other in (eve, site.client):
            assert "not a push of yours" in other.preflight(conf).errors[0].message
            assert not other.preflight({"model_repo": conf["model_repo"].rsplit("/", 2)[0] + "/_files"}).ok
            with pytest.raises(ApiError, match="There is no push"):
                other.remove_pushes("repo")
        assert eve.pushes() == []
        site.client.set_team(user, [user, "eve"])
        assert client.transfer(f"user:{user}", f"team:{user}").pushes == ("repo",)
        assert eve.preflight(conf).ok
        eve.remove_pushes("repo")
    with site.http_as(user) as http:
        assert "No pushes yet" in http.get("/slipway/pushes").text


@pytest.mark.parametrize(
    ("lost", "words"),
    [("model.safetensors", "no weights"), ("config.json", "no config.json"), ("tokenizer.json", "no tokenizer")],
)
def test_a_folder_that_cannot_be_built_is_refused_before_anything_is_sent(client, repo, lost, words):
    (repo / lost).unlink()
    with pytest.raises(SlipwayError, match=words):
        client.push(repo)
    assert client.pushes() == []


def test_submit_and_apply_take_an_adapters_folder_and_the_folder_that_it_was_trained_on(
    site, client, user, repo, tmp_path
):
    save_adapter(folder := tmp_path / "fleet/Modèle été", repo)
    assert FolderRepo(str(folder)).read_json("adapter_config.json")["base_model_name_or_path"] == str(repo)
    options = "--set", "max_input_tokens=96", "--label", "commit=1f0c9e2"
    code, started = slipway_json("submit", folder, *options, env=site.env_as(user))
    conf = site.airflow("GET", "dags/{dag_id}/dagRuns/{run_id}".format_map(started))["conf"]
    assert (code, conf["labels"]) == (0, {"commit": "1f0c9e2"})
    assert {each.model_repo for each in client.pushes()} == {conf["model_repo"], conf["base_repo"]}
    assert client.preflight(conf).ok
    (tmp_path / "fleet/shop.yaml").write_text(json.dumps({"model_name": "shop", "model_repo": f"./{folder.name}"}))
    code, changes = slipway_json("apply", tmp_path / "fleet", "--dry-run", env=site.env_as(user))
    assert (code, [each["action"] for each in changes], len(client.pushes())) == (0, ["create"], 2)
    assert run("slipway", "submit", "./nowhere", env=site.env_as(user)).returncode == 2
    unpushed = client.submit({"model_repo": str(repo)}, push=False)
    assert site.airflow("GET", f"dags/{unpushed.dag_id}/dagRuns/{unpushed.run_id}")["conf"] == {"model_repo": str(repo)}


def test_the_sweeper_keeps_a_push_while_a_redeploy_or_a_rollback_could_need_it(site, client, user, repo, minio):
    ledger, before = site.ledger, keys_in(minio)
    offer(client, b"never sent")
    older = deploy(ledger, admit(ledger, user=user, model_repo=client.push(repo)))
    (repo / "generation_config.json").write_text("{}")
    newer = deploy(ledger, admit(ledger, user=user, model_repo=(latest := client.push(repo))))
    assert (older.submission_id, newer.submission_id) == ("repo_v1", "repo_v2")
    age(site, user, "23 hours")
    assert len(client.pushes()) == 3
    for ticket in (older, newer):
        change_endpoint(ledger, "promote", user, ticket.submission_id, user=user)
    clean_up(ledger, withdraw(ledger, older, user=user))
    age(site, user, "30 days")
    assert [each.needed_by for each in client.pushes()] == [("repo_v2",), ("repo_v1",)]
    with pytest.raises(ApiError, match="needed by repo_v2"):
        client.remove_pushes("repo")
    with site.http_as(user) as http:
        assert latest in http.get("/slipway/pushes").text

    change_endpoint(ledger, "delete", user, user=user)
    clean_up(ledger, withdraw(ledger, newer, user=user, keep_builds=True))
    age(site, user, "13 days")
    assert len(client.pushes()) == 2
    age(site, user, "15 days")
    assert [each.model_repo for each in client.pushes()] == [latest]
    assert client.preflight({"model_repo": latest, "max_input_tokens": 96}).ok  # They shared their weights.
    clean_up(ledger, withdraw(ledger, newer, user=user))
    age(site, user, "15 days")
    assert (client.pushes(), keys_in(minio)) == ([], before)
