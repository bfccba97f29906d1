"""What shapes the API. Each field is a flag of `oarlock serve`; `LLM` takes those that are not about HTTP."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from oarlock.config.engine import Positive
from oarlock.config.errors import StartError

Text = Annotated[str, Meta(min_length=1)]


class ServerConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    host: Annotated[str, Meta(description="Where to listen. :: is both IPv6 and IPv4.")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=1, le=65535, description="The API's port.")] = 8000
    root_path: Annotated[str, Meta(description="The path prefix that a proxy in front adds.")] = ""
    allowed_origins: Annotated[list[str], Meta(description="Origins whose web pages may call the API.")] = []
    served_model_name: Annotated[
        list[Text], Meta(description="Names that clients ask for; replies use the first. Unset: MODEL.")
    ] = []

    api_key: Annotated[list[Text], Meta(description="Keys, of which clients must send one.")] = []
    api_key_file: Annotated[
        Text | None, Meta(description="A file with one key a line, read again when it changes.")
    ] = None
    ssl_certfile: Annotated[
        Text | None, Meta(description="Serve HTTPS with this certificate, read again when it changes.")
    ] = None
    ssl_keyfile: Annotated[Text | None, Meta(description="The certificate's private key.")] = None
    ssl_ca_certs: Annotated[Text | None, Meta(description="The authorities of clients' certificates.")] = None
    ssl_cert_reqs: Annotated[
        Literal[0, 1, 2], Meta(description="Clients' certificates are 0 ignored, 1 optional or 2 required.")
    ] = 0
    ssl_ciphers: Annotated[Text | None, Meta(description="An OpenSSL cipher list, for TLS 1.2.")] = None

    chat_template: Annotated[
        Text | None, Meta(description="A Jinja template or its file, in place of the tokenizer's.")
    ] = None
    default_chat_template_kwargs: Annotated[
        dict[str, Any], Meta(description="JSON of template variables, which a request's own override.")
    ] = {}
    trust_request_chat_template: Annotated[
        bool, Meta(description="Render templates that come in requests.")
    ] = False
    enable_auto_tool_choice: Annotated[
        bool, Meta(description="Always on: the model may decide when to call a tool.")
    ] = False
    tool_call_parser: Annotated[
        Literal["hermes", "llama3_json", "mistral"] | None,
        Meta(description="The model's format for tool calls. Unset: the one that its template teaches."),
    ] = None
    reasoning_parser: Annotated[
        Literal["qwen3", "deepseek_r1"] | None, Meta(description="Put thinking text in `reasoning`.")
    ] = None

    generation_config: Annotated[
        Text,
        Meta(description="Sampling defaults: auto is the model's, vllm is none, or else name a folder."),
    ] = "auto"
    override_generation_config: Annotated[
        dict[str, Any], Meta(description="JSON that is laid over generation_config.json.")
    ] = {}
    seed: Annotated[
        int | None, Meta(description="Draws the seeds of requests that have none. Unset: the system does.")
    ] = None
    max_logprobs: Annotated[
        int, Meta(ge=-1, description="The most alternatives a request may ask for. -1 is the vocabulary.")
    ] = 20
    return_tokens_as_token_ids: Annotated[
        bool, Meta(description="Write the tokens of logprobs as token_id:N.")
    ] = False
    enable_prompt_tokens_details: Annotated[bool, Meta(description="Report cached tokens in usage.")] = False
    enable_force_include_usage: Annotated[bool, Meta(description="Put usage in every stream.")] = False
    enable_log_requests: Annotated[
        bool, Meta(description="Log each request's id, status and time. Never its text.")
    ] = False

    enable_prompt_embeds: Annotated[bool, Meta(description="Accept embeddings in place of text.")] = False
    limit_mm_per_prompt: Annotated[
        dict[str, int], Meta(description='The most media in a prompt, such as {"image": 2}.')
    ] = {}
    allowed_media_domains: Annotated[
        list[Text], Meta(description="The only hosts that images may be fetched from.")
    ] = []
    allowed_local_media_path: Annotated[
        Text | None, Meta(description="The folder that file: images may be read from.")
    ] = None

    max_body_bytes: Annotated[Positive, Meta(description="The largest request body.")] = 32 << 20
    max_num_queued_reqs: Annotated[
        Positive, Meta(description="The most choices that wait or run. More get 503.")
    ] = 8192
    max_num_queued_tokens: Annotated[
        Positive | None, Meta(description="The most prompt tokens that wait for a first token.")
    ] = None
    max_journal_bytes: Annotated[
        Positive, Meta(description="The memory that open requests may hold in the API process.")
    ] = 512 << 20

    def __post_init__(self) -> None:
        if not self.ssl_certfile and (self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs):
            raise StartError("The other --ssl-* flags need --ssl-certfile.")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise StartError("--ssl-cert-reqs needs --ssl-ca-certs.")
