-- A ledger as revision 0001 stored it. Never edit it: later revisions must open it.
CREATE EXTENSION IF NOT EXISTS pg_trgm WITH SCHEMA public;
CREATE TABLE public.slipway_builds (
    id text NOT NULL,
    uri text NOT NULL,
    state character varying(32) NOT NULL,
    kind text NOT NULL,
    repo text NOT NULL,
    commit text NOT NULL,
    holder text,
    profile character varying(32) NOT NULL,
    format_version bigint NOT NULL,
    holder_attempt bigint,
    manifest json,
    updated_at timestamp with time zone NOT NULL
);
CREATE TABLE public.slipway_claims (
    submission_id text NOT NULL,
    kind text NOT NULL,
    build_id text NOT NULL,
    reused boolean NOT NULL
);
CREATE TABLE public.slipway_history (
    id bigint NOT NULL,
    submission_id text NOT NULL,
    status character varying(32) NOT NULL,
    at timestamp with time zone NOT NULL,
    by text NOT NULL
);
CREATE SEQUENCE public.slipway_history_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.slipway_history_id_seq OWNED BY public.slipway_history.id;
CREATE TABLE public.slipway_runs (
    id bigint NOT NULL,
    dag_id text NOT NULL,
    run_id text NOT NULL,
    fingerprint text NOT NULL,
    submission_id text,
    attempt bigint NOT NULL,
    warnings json NOT NULL,
    failure json,
    last_report json,
    created_at timestamp with time zone NOT NULL
);
CREATE SEQUENCE public.slipway_runs_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.slipway_runs_id_seq OWNED BY public.slipway_runs.id;
CREATE TABLE public.slipway_stages (
    run bigint NOT NULL,
    name text NOT NULL,
    map_index bigint NOT NULL,
    started_at timestamp with time zone NOT NULL,
    ended_at timestamp with time zone
);
CREATE TABLE public.slipway_submissions (
    number bigint NOT NULL,
    id text NOT NULL,
    service_name text NOT NULL,
    owner bigint NOT NULL,
    deploy_run bigint NOT NULL,
    repo_slug text NOT NULL,
    model_repo text NOT NULL,
    model_name text NOT NULL,
    developer_uid text,
    service_url text,
    version bigint NOT NULL,
    attempt bigint NOT NULL,
    status character varying(32) NOT NULL,
    failure_code character varying(32),
    closing character varying(32),
    withdrawn boolean NOT NULL,
    was_inactive boolean NOT NULL,
    content json NOT NULL,
    warnings json NOT NULL,
    spec_uris json NOT NULL,
    plan json,
    failure json,
    stress json,
    created_at timestamp with time zone NOT NULL,
    updated_at timestamp with time zone NOT NULL,
    deployed_at timestamp with time zone,
    builds_expire_at timestamp with time zone
);
CREATE SEQUENCE public.slipway_submissions_number_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.slipway_submissions_number_seq OWNED BY public.slipway_submissions.number;
CREATE TABLE public.slipway_version (
    version_num character varying(32) NOT NULL
);
ALTER TABLE ONLY public.slipway_history ALTER COLUMN id SET DEFAULT nextval('public.slipway_history_id_seq'::regclass);
ALTER TABLE ONLY public.slipway_runs ALTER COLUMN id SET DEFAULT nextval('public.slipway_runs_id_seq'::regclass);
ALTER TABLE ONLY public.slipway_submissions ALTER COLUMN number SET DEFAULT nextval('public.slipway_submissions_number_seq'::regclass);
INSERT INTO public.slipway_builds VALUES ('5dccfc1a66ab49d2a31e', 's3://slipway-models/slipway/builds/5dccfc1a66ab49d2a31e/', 'complete', 'model', 'acme/chat', 'cccccccccccccccccccccccccccccccccccccccc', NULL, 'w8a16', 1, NULL, '{"format_version": 1, "repo": "a/b", "commit": "c", "profile": "w8a16", "source_bytes": 1, "files": [], "layer_errors": {}}', '2026-12-25 10:38:12.126223+00');
INSERT INTO public.slipway_claims VALUES ('acme-chat_v1', 'model', '5dccfc1a66ab49d2a31e', true);
INSERT INTO public.slipway_history VALUES (1, 'acme-chat_v1', 'pending', '2026-12-25 10:38:12.052817+00', 'deploy_submission/4b0cd710fb324d39900698db818dde41');
INSERT INTO public.slipway_history VALUES (2, 'acme-chat_v1', 'deployed', '2026-12-25 10:38:12.169002+00', 'deploy_submission/4b0cd710fb324d39900698db818dde41');
INSERT INTO public.slipway_history VALUES (3, 'acme-chat_v2', 'pending', '2026-12-25 10:38:12.188396+00', 'deploy_submission/15deaaf354ac4a9e9b5609ed7e58f7fc');
INSERT INTO public.slipway_history VALUES (4, 'acme-chat_v2', 'failed', '2026-12-25 10:38:12.430699+00', 'deploy_submission/15deaaf354ac4a9e9b5609ed7e58f7fc');
INSERT INTO public.slipway_history VALUES (5, 'acme-chat_v2', 'torndown', '2026-12-25 10:38:12.45985+00', 'deploy_submission/15deaaf354ac4a9e9b5609ed7e58f7fc');
INSERT INTO public.slipway_runs VALUES (1, 'deploy_submission', '4b0cd710fb324d39900698db818dde41', '', 'acme-chat_v1', 1, '[]', NULL, NULL, '2026-12-25 10:38:12.011702+00');
INSERT INTO public.slipway_runs VALUES (2, 'deploy_submission', '15deaaf354ac4a9e9b5609ed7e58f7fc', '', 'acme-chat_v2', 1, '[]', NULL, NULL, '2026-12-25 10:38:12.174044+00');
INSERT INTO public.slipway_stages VALUES (1, 'admit', -1, '2026-12-25 10:38:12.060315+00', NULL);
INSERT INTO public.slipway_stages VALUES (1, 'deploy', -1, '2026-12-25 10:38:12.067956+00', '2026-12-25 10:38:12.074729+00');
INSERT INTO public.slipway_stages VALUES (2, 'admit', -1, '2026-12-25 10:38:12.191477+00', NULL);
INSERT INTO public.slipway_submissions VALUES (2, 'acme-chat_v2', 'acme-chat-v2', 2, 2, 'acme-chat', 'acme/chat', 'acme-chat_v2', NULL, NULL, 2, 1, 'torndown', 'too_slow', NULL, false, false, '{"model_repo": "acme/chat", "model_revision": "main", "profile": "w8a16", "formatter": {"memory_template": "{bot_name}''s Persona: {memory}\n####\n", "prompt_template": "{prompt}\n<START>\n", "bot_template": "{bot_name}: {message}\n", "user_template": "{user_name}: {message}\n", "response_template": "{bot_name}:", "truncate_by_message": false}, "generation_params": {"temperature": 1.0, "top_p": 1.0, "min_p": 0.0, "top_k": 40, "presence_penalty": 0.0, "frequency_penalty": 0.0, "repetition_penalty": 1.0, "stopping_words": ["\n"], "max_input_tokens": 1024, "max_output_tokens": 64, "best_of": 8}, "reward_repo": null, "reward_revision": null, "reward_formatter": null, "max_latency_s": 4.0, "submission_id": "acme-chat_v2", "model_name": "acme-chat_v2", "developer_uid": null}', '[]', '[]', '{"submission": {"model_repo": "acme/chat", "model_revision": "main", "profile": "w8a16", "formatter": {"memory_template": "{bot_name}''s Persona: {memory}\n####\n", "prompt_template": "{prompt}\n<START>\n", "bot_template": "{bot_name}: {message}\n", "user_template": "{user_name}: {message}\n", "response_template": "{bot_name}:", "truncate_by_message": false}, "generation_params": {"temperature": 1.0, "top_p": 1.0, "min_p": 0.0, "top_k": 40, "presence_penalty": 0.0, "frequency_penalty": 0.0, "repetition_penalty": 1.0, "stopping_words": ["\n"], "max_input_tokens": 1024, "max_output_tokens": 64, "best_of": 8}, "reward_repo": null, "reward_revision": null, "reward_formatter": null, "max_latency_s": 4.0, "submission_id": "acme-chat_v2", "model_name": "acme-chat_v2", "developer_uid": null}, "builds": [{"kind": "model", "repo": "acme/chat", "commit": "cccccccccccccccccccccccccccccccccccccccc", "profile": "w8a16", "source_bytes": 1000000, "stored_bytes": 1000000, "parameters": 1000000, "gpu_bytes": 1000000, "scratch_bytes": 0, "cache_bytes_per_token": 0, "max_parallel": 1}]}', '{"code": "too_slow", "owner": "submitter", "stage": "deploy", "message": "Found.", "remedy": "Do."}', NULL, '2026-12-25 10:38:12.183339+00', '2026-12-25 10:38:12.46115+00', NULL, NULL);
INSERT INTO public.slipway_submissions VALUES (1, 'acme-chat_v1', 'acme-chat-v1', 1, 1, 'acme-chat', 'acme/chat', 'acme-chat_v1', 'dev_1', 'http://service', 1, 1, 'deployed', NULL, NULL, false, false, '{"model_repo": "acme/chat", "model_revision": "main", "profile": "w8a16", "formatter": {"memory_template": "{bot_name}''s Persona: {memory}\n####\n", "prompt_template": "{prompt}\n<START>\n", "bot_template": "{bot_name}: {message}\n", "user_template": "{user_name}: {message}\n", "response_template": "{bot_name}:", "truncate_by_message": false}, "generation_params": {"temperature": 1.0, "top_p": 1.0, "min_p": 0.0, "top_k": 40, "presence_penalty": 0.0, "frequency_penalty": 0.0, "repetition_penalty": 1.0, "stopping_words": ["\n"], "max_input_tokens": 1024, "max_output_tokens": 64, "best_of": 8}, "reward_repo": null, "reward_revision": null, "reward_formatter": null, "max_latency_s": 4.0, "submission_id": "acme-chat_v1", "model_name": "acme-chat_v1", "developer_uid": "dev_1"}', '[]', '[]', '{"submission": {"model_repo": "acme/chat", "model_revision": "main", "profile": "w8a16", "formatter": {"memory_template": "{bot_name}''s Persona: {memory}\n####\n", "prompt_template": "{prompt}\n<START>\n", "bot_template": "{bot_name}: {message}\n", "user_template": "{user_name}: {message}\n", "response_template": "{bot_name}:", "truncate_by_message": false}, "generation_params": {"temperature": 1.0, "top_p": 1.0, "min_p": 0.0, "top_k": 40, "presence_penalty": 0.0, "frequency_penalty": 0.0, "repetition_penalty": 1.0, "stopping_words": ["\n"], "max_input_tokens": 1024, "max_output_tokens": 64, "best_of": 8}, "reward_repo": null, "reward_revision": null, "reward_formatter": null, "max_latency_s": 4.0, "submission_id": "acme-chat_v1", "model_name": "acme-chat_v1", "developer_uid": "dev_1"}, "builds": [{"kind": "model", "repo": "acme/chat", "commit": "cccccccccccccccccccccccccccccccccccccccc", "profile": "w8a16", "source_bytes": 1000000, "stored_bytes": 1000000, "parameters": 1000000, "gpu_bytes": 1000000, "scratch_bytes": 0, "cache_bytes_per_token": 0, "max_parallel": 1}]}', NULL, '{"requests": 1, "failed": 0, "percentiles": {"5": 1.0, "10": 1.0, "20": 1.0, "30": 1.0, "40": 1.0, "50": 1.0, "60": 1.0, "70": 1.0, "80": 1.0, "90": 1.0, "95": 1.0, "99": 1.0}, "mean_s": 1.0, "limit_s": 4.0, "percentile": 70, "passed": true, "latencies_s": [1.0], "sample_replies": ["Hi."]}', '2026-12-25 10:38:12.047238+00', '2026-12-25 10:38:12.166861+00', '2026-12-25 10:38:12.165437+00', NULL);
INSERT INTO public.slipway_version VALUES ('0001');
SELECT pg_catalog.setval('public.slipway_history_id_seq', 5, true);
SELECT pg_catalog.setval('public.slipway_runs_id_seq', 2, true);
SELECT pg_catalog.setval('public.slipway_submissions_number_seq', 2, true);
ALTER TABLE ONLY public.slipway_builds
    ADD CONSTRAINT slipway_builds_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.slipway_builds
    ADD CONSTRAINT slipway_builds_uri_key UNIQUE (uri);
ALTER TABLE ONLY public.slipway_claims
    ADD CONSTRAINT slipway_claims_pkey PRIMARY KEY (submission_id, kind);
ALTER TABLE ONLY public.slipway_history
    ADD CONSTRAINT slipway_history_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.slipway_runs
    ADD CONSTRAINT slipway_runs_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.slipway_stages
    ADD CONSTRAINT slipway_stages_pkey PRIMARY KEY (run, name, map_index);
ALTER TABLE ONLY public.slipway_submissions
    ADD CONSTRAINT slipway_submissions_id_key UNIQUE (id);
ALTER TABLE ONLY public.slipway_submissions
    ADD CONSTRAINT slipway_submissions_pkey PRIMARY KEY (number);
ALTER TABLE ONLY public.slipway_submissions
    ADD CONSTRAINT slipway_submissions_service_name_key UNIQUE (service_name);
ALTER TABLE ONLY public.slipway_version
    ADD CONSTRAINT slipway_version_pkc PRIMARY KEY (version_num);
CREATE INDEX ix_slipway_builds_state ON public.slipway_builds USING btree (state);
CREATE INDEX ix_slipway_claims_build_id ON public.slipway_claims USING btree (build_id);
CREATE INDEX ix_slipway_history_submission_id ON public.slipway_history USING btree (submission_id);
CREATE UNIQUE INDEX slipway_builds_live ON public.slipway_builds USING btree (repo, commit, profile, format_version, kind) WHERE ((state)::text = ANY ((ARRAY['building'::character varying, 'complete'::character varying])::text[]));
CREATE UNIQUE INDEX slipway_runs_by_name ON public.slipway_runs USING btree (run_id, dag_id, fingerprint);
CREATE INDEX slipway_runs_refused ON public.slipway_runs USING btree (id) WHERE ((submission_id IS NULL) AND (failure IS NOT NULL));
CREATE INDEX slipway_submissions_by_developer ON public.slipway_submissions USING btree (developer_uid, number);
CREATE INDEX slipway_submissions_by_failure ON public.slipway_submissions USING btree (failure_code, number);
CREATE INDEX slipway_submissions_by_repo ON public.slipway_submissions USING btree (repo_slug, version);
CREATE INDEX slipway_submissions_by_status ON public.slipway_submissions USING btree (status, number);
CREATE INDEX slipway_submissions_by_text ON public.slipway_submissions USING gin (id public.gin_trgm_ops, model_repo public.gin_trgm_ops, model_name public.gin_trgm_ops, developer_uid public.gin_trgm_ops);
ALTER TABLE ONLY public.slipway_claims
    ADD CONSTRAINT slipway_claims_build_id_fkey FOREIGN KEY (build_id) REFERENCES public.slipway_builds(id);
ALTER TABLE ONLY public.slipway_claims
    ADD CONSTRAINT slipway_claims_submission_id_fkey FOREIGN KEY (submission_id) REFERENCES public.slipway_submissions(id);
ALTER TABLE ONLY public.slipway_history
    ADD CONSTRAINT slipway_history_submission_id_fkey FOREIGN KEY (submission_id) REFERENCES public.slipway_submissions(id);
ALTER TABLE ONLY public.slipway_stages
    ADD CONSTRAINT slipway_stages_run_fkey FOREIGN KEY (run) REFERENCES public.slipway_runs(id);
ALTER TABLE ONLY public.slipway_submissions
    ADD CONSTRAINT slipway_submissions_deploy_run_fkey FOREIGN KEY (deploy_run) REFERENCES public.slipway_runs(id);
ALTER TABLE ONLY public.slipway_submissions
    ADD CONSTRAINT slipway_submissions_owner_fkey FOREIGN KEY (owner) REFERENCES public.slipway_runs(id);
