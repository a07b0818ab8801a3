"""What Aviary does with each field and each type of object in the SDKs' requests.

For each place, as `sdk_types` names it, a verdict lists types as :TYPE, fields as FIELD, and the field of
one type as TYPE.FIELD. The verdicts are:

    read      It is content, and reaches the prompt.
    honoured  It takes effect, or only names something. The types within it are decided in their turn.
    whole     It is read or honoured as one piece of JSON, whatever is within it.
    ignored   It has no effect, and a header says so.
    refused   The request gets a 400.
"""

from aviary.api.responses.compaction import pack

_IMAGE = "data:image/png;base64,AAAA"
_SCHEMA = {"type": "object", "properties": {"zqword": {"type": "string"}}}
_SAMPLES = {
    ".model": "wren",
    ".stream": False,
    ".schema": _SCHEMA,
    ".parameters": _SCHEMA,
    ".logit_bias": {"20": 1},
    ".image_url": _IMAGE,
    ".arguments": '{"a": "zqword"}',
    ".caller": {"type": "program", "caller_id": "a"},
    ".allowed_callers": ["direct"],
}

COMPLETIONS = {
    "": {
        "read": "prompt suffix",
        "honoured": "model best_of echo frequency_penalty logit_bias logprobs max_tokens n presence_penalty "
        "seed stop stream stream_options temperature top_p",
        "ignored": "user",
    },
    "stream_options": {"honoured": "include_usage", "ignored": "include_obfuscation"},
}
COMPLETIONS_SAMPLES = _SAMPLES

CHAT = {
    "": {
        "read": "messages tools",
        "honoured": "model frequency_penalty logit_bias logprobs max_completion_tokens "
        "max_tokens n seed stop "
        "parallel_tool_calls presence_penalty prompt_cache_key reasoning_effort response_format store stream "
        "stream_options temperature tool_choice top_logprobs top_p",
        "ignored": "metadata prompt_cache_options prompt_cache_retention safety_identifier "
        "service_tier user verbosity web_search_options",
        "whole": "prediction",
        "refused": "audio function_call functions modalities moderation",
    },
    "messages": {
        "read": ":developer :system :user :tool :function content function_call refusal tool_calls",
        "honoured": ":assistant name tool_call_id",
        "refused": "audio",
    },
    "content": {
        "read": ":text :refusal :image_url :file text refusal image_url file",
        "ignored": "prompt_cache_breakpoint",
        "refused": ":input_audio",
    },
    "image_url": {"read": "url", "honoured": "detail"},
    "file": {"read": "file_data", "honoured": "file_id", "ignored": "filename"},
    "function_call": {"read": "name arguments"},
    "tool_calls": {"read": ":function :custom function custom", "honoured": "id"},
    "tools": {"read": ":function :custom function custom"},
    "function": {"read": "name description arguments parameters", "honoured": "strict"},
    "custom": {"read": "name description input", "honoured": "format"},
    "format": {"honoured": ":text", "read": ":grammar grammar"},
    "grammar": {"read": "definition", "honoured": "syntax"},
    "tool_choice": {"whole": ":allowed_tools :function :custom"},
    "response_format": {"honoured": ":text :json_object :json_schema json_schema"},
    "json_schema": {"read": "description schema", "honoured": "name strict"},
    "stream_options": COMPLETIONS["stream_options"],
}
_FEED = {"type": "function", "function": {"name": "feed"}}
CHAT_SAMPLES = _SAMPLES | {
    ".image_url": {"url": _IMAGE},
    ".url": _IMAGE,
    ".file": {"file_data": _IMAGE},
    ".file_data": _IMAGE,
    "file": {"file_data": _IMAGE},
    "modalities": ["audio"],
    "function_call": {"name": "a"},
    "tool_choice": "auto",
    "tool_choice:function": _FEED,
    "tool_choice:custom": {"custom": {"name": "patch"}},
    "tool_choice:allowed_tools": {"allowed_tools": {"mode": "auto", "tools": [_FEED]}},
}

_HOSTED_TOOLS = (
    ":file_search :web_search :web_search_2025_08_26 :web_search_preview :web_search_preview_2025_03_11 :mcp "
    ":code_interpreter :programmatic_tool_calling :image_generation :clock"
)
RESPONSES = {
    "": {
        "read": "input instructions tools",
        "honoured": "model background include max_output_tokens max_tool_calls metadata parallel_tool_calls "
        "previous_response_id prompt_cache_key reasoning store stream stream_options temperature text "
        "tool_choice top_logprobs top_p truncation",
        "ignored": "background_options prompt_cache_options prompt_cache_retention safety_identifier "
        "service_tier storage_routing user",
        "refused": "access_programs context_management conversation image moderation prompt",
    },
    "input": {
        "read": ":message :reasoning :function_call :function_call_output :custom_tool_call :shell_call "
        ":custom_tool_call_output :shell_call_output :local_shell_call :local_shell_call_output :mcp_call "
        ":apply_patch_call :additional_tools :tool_search_call :tool_search_output :current_time_reminder "
        ":clock_call_output :program :program_output :web_search_call :file_search_call "
        ":code_interpreter_call content summary input output result code current_time server_label "
        "name namespace additional_tools.tools tool_search_output.tools",
        "honoured": ":item_reference :configuration_update :compaction :compaction_trigger :computer_call "
        ":computer_call_output :apply_patch_call_output :clock_call id call_id status role reasoning text "
        "tools compaction.encrypted_content function_call_output.name function_call_output.namespace",
        "whole": "arguments action actions operation queries results outputs error shell_call_output.output "
        "computer_call_output.output",
        "ignored": ":image_generation_call :mcp_list_tools :mcp_approval_request :mcp_approval_response "
        ":video_metadata_call :video_metadata_call_output :video_read_call :video_read_call_output "
        ":reasoning_deadline phase async caller execution environment encrypted_content container_id "
        "max_output_length pending_safety_checks acknowledged_safety_checks approval_request_id fingerprint",
    },
    "content": {
        "read": ":input_text :output_text :refusal :reasoning_text :input_image text refusal image_url",
        "honoured": "file_id detail",
        "ignored": "annotations logprobs prompt_cache_breakpoint",
        "refused": ":input_file :input_audio :input_video_reference",
    },
    "summary": {"read": ":summary_text text"},
    "tools": {
        "read": ":function :custom :namespace name description tools tool_search.description",
        "honoured": ":shell :local_shell :apply_patch :computer :computer_use_preview :tool_search strict "
        "allowed_callers format execution display_height display_width replace add remove",
        "whole": "parameters environment",
        "ignored": f"{_HOSTED_TOOLS} :video_read async defer_loading output_schema",
    },
    "replace": {"honoured": "definition reference"},
    "reference": {
        "whole": ":function :custom :namespace :shell :apply_patch :computer "
        f":computer_use_preview :tool_search {_HOSTED_TOOLS}"
    },
    "format": {
        "honoured": ":text :json_object :json_schema name strict syntax",
        "read": ":grammar definition description schema",
    },
    "text": {"honoured": "format", "ignored": "verbosity"},
    "reasoning": {"honoured": "effort summary generate_summary", "ignored": "context mode experimental"},
    "tool_choice": {
        "whole": ":allowed_tools :function :custom :shell :apply_patch :computer :computer_use "
        ":computer_use_preview",
        "refused": ":file_search :web_search_preview :web_search_preview_2025_03_11 :image_generation :mcp "
        ":code_interpreter :programmatic_tool_calling",
    },
    "stream_options": {"ignored": "include_obfuscation"},
}
_RESULTS = {"results": [{"text": "zqword"}]}
RESPONSES_SAMPLES = _SAMPLES | {
    "input:web_search_call": _RESULTS,
    "input:file_search_call": _RESULTS,
    "input:compaction.encrypted_content": pack("zqword", []),
    "input:mcp_call": {"output": "zqword"},
    "content:input_image": {"image_url": _IMAGE},
    "tools:tool_search": {"execution": "client"},
    "tools:shell.environment": {"type": "local"},
    "tool_choice": "auto",
    "tool_choice:function": {"name": "feed"},
    "tool_choice:custom": {"name": "patch"},
    "tool_choice:allowed_tools": {"tools": [{"type": "function", "name": "feed"}]},
}

MESSAGES = {
    "": {
        "read": "messages system tools",
        "honoured": "model max_tokens output_config stop_sequences stream thinking thread "
        "tool_choice resumption",
        "ignored": "billing_policy cache_control context_management diagnostics fallback_credit_token "
        "fallbacks inference_geo metadata server_timeout_minutes service_tier speed "
        "betas user_profile_id workspace_id",  # The SDK sends these three as headers.
        "refused": "compaction container mcp_servers",
    },
    "messages": {"read": ":user :assistant content", "honoured": ":system clear_at output_config"},
    "content": {
        "read": ":text :image :document :search_result :thinking :tool_use :server_tool_use :mcp_tool_use "
        ":tool_reference :browser_state :web_search_tool_result text thinking source title context content "
        "name server_name tool_name",
        "honoured": ":tool_result :mcp_tool_result :web_fetch_tool_result :advisor_tool_result "
        ":code_execution_tool_result :bash_code_execution_tool_result "
        ":text_editor_code_execution_tool_result "
        ":tool_search_tool_result :compaction :tool_addition :tool_removal id tool_use_id "
        "is_error status tool "
        "tool_changes server_tool_use.name thinking.signature",
        "whole": "input tabs state_changes web_search_tool_result.content web_fetch_tool_result.content "
        "advisor_tool_result.content code_execution_tool_result.content tool_search_tool_result.content "
        "bash_code_execution_tool_result.content text_editor_code_execution_tool_result.content",
        "ignored": ":redacted_thinking :mcp_tool_listing :fallback cache_control citations transformations "
        "signature caller toolset_name encrypted_content",
        "refused": ":container_upload",
    },
    "source": {
        "read": ":base64 :text :content data content",
        "honoured": ":url :file url file_id media_type",
    },
    "tool": {
        "honoured": ":tool_reference :tool_definition name definition",
        "ignored": ":mcp_tool_reference :mcp_toolset_reference",
    },
    "tools": {
        "read": ":custom custom.name description input_examples",
        "honoured": ":bash_20241022 :bash_20250124 :text_editor_20241022 "
        ":text_editor_20250124 :wait_20261101 "
        ":text_editor_20250429 :text_editor_20250728 :memory_20250818 :computer_20241022 :computer_20250124 "
        ":computer_20251124 name strict allowed_callers display_height_px display_width_px enable_zoom "
        "max_characters max_wait_seconds",
        "whole": "input_schema",
        "ignored": ":code_execution_20250522 :code_execution_20250825 :code_execution_20260120 :mcp_toolset "
        ":code_execution_20260521 :web_search_20250305 :web_search_20260209 :web_search_20260318 "
        ":web_fetch_20250910 :web_fetch_20260209 :web_fetch_20260309 :web_fetch_20260318 :advisor_20260301 "
        ":tool_search_tool_bm25 :tool_search_tool_bm25_20251119 :tool_search_tool_regex "
        ":tool_search_tool_regex_20251119 :browser_toolset_20260801 :computer_toolset_20260801 "
        "cache_control defer_loading eager_input_streaming display_number",
    },
    "tool_choice": {"honoured": ":auto :any :tool :none name disable_parallel_tool_use"},
    "thinking": {
        "honoured": ":enabled :disabled :adaptive :between_tools budget_tokens",
        "ignored": "display block_binding",
    },
    "output_config": {"honoured": "effort format", "ignored": "task_budget"},
    "format": {"read": ":json_schema schema"},
    "thread": {"honoured": ":create :continue previous_message_id"},
    "resumption": {"honoured": ":disabled", "ignored": ":enabled"},
}
MESSAGES_SAMPLES = _SAMPLES | {
    ".input_schema": _SCHEMA,
    "tool_choice:tool.name": "feed",
    "content:document.source": {"type": "text", "data": "zqword"},
}
