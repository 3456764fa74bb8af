"""Calls to an OpenAI-compatible chat endpoint, whose key never reaches a message or a file."""

import os
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import openai

from actors.episode import PolicyError
from deepcontrol_core.errors import UserError

# Not OPENAI_API_KEY, which would then go to whichever endpoint is named.
KEY_VARIABLE = "DEEPCONTROL_ENDPOINT_KEY"
RETRIES = 3
HIDDEN_TOKENS = 8192
SHORTEST_SECRET = 6  # A placeholder key such as "x" must not be cut out of answers.


def chat_messages(texts: Sequence[str], system: str | None = None) -> list[Any]:
    """Returns texts as turns that alternate, the user's first. `<|` usually opens a special token."""
    messages = [{"role": "system", "content": system}] if system else []
    return messages + [
        {"role": "assistant", "content": text}
        if index % 2
        else {"role": "user", "content": text.replace("<|", "< |")}
        for index, text in enumerate(texts)
    ]


class EndpointClient:
    """A failure that may pass raises `PolicyError`, after the retries. A refusal raises `UserError`."""

    def __init__(self, url: str, model: str, key_variable: str) -> None:
        if (parts := urlsplit(url)).scheme not in ("http", "https"):
            raise UserError("An endpoint is a base URL, such as http://127.0.0.1:8000/v1.")
        self.model, self._key_variable = model, key_variable
        key = os.environ.get(key_variable, "").strip()
        self._client = openai.AsyncOpenAI(base_url=url, api_key=key or "none", max_retries=RETRIES)
        self._secrets = [secret for secret in (key, parts.password, parts.query) if secret]
        self._is_reasoner = False
        self.tokens = Counter[str]()  # `read` and `written`, as the endpoint counts them

    async def reply(self, messages: list[Any], max_tokens: int) -> Any:
        try:
            response = await self._complete(messages, max_tokens)
        except (openai.AuthenticationError, openai.PermissionDeniedError, openai.NotFoundError) as error:
            raise UserError(
                f"The endpoint refused {self.model} with HTTP {error.status_code}: "
                f"{self.hidden(error.body)[:300]}. "
                f"Check the URL (it usually ends in /v1), the model's name and {self._key_variable}."
            ) from None
        except (openai.APIError, ValueError) as error:
            said = f"{error}: {body}" if (body := getattr(error, "body", None)) else error
            raise PolicyError(f"The endpoint failed. {self.hidden(said)[:300]}") from None
        if not getattr(response, "choices", None) or not getattr(response.choices[0], "message", None):
            raise PolicyError(f"The endpoint's answer is no chat completion: {self.hidden(response)[:200]}")
        if usage := response.usage:
            self.tokens.update(read=usage.prompt_tokens or 0, written=usage.completion_tokens or 0)
        return response.choices[0].message

    def hidden(self, said: object) -> str:
        """Returns what the endpoint said without our secrets, since it ends up in files."""
        text = str(said)
        for secret in self._secrets:
            text = text.replace(secret, "[hidden]") if len(secret) >= SHORTEST_SECRET else text
        return text

    async def aclose(self) -> None:
        await self._client.close()

    async def _complete(self, messages: list[Any], max_tokens: int) -> Any:
        """No stop strings are sent, because a server would also stop inside a thought, and drop the tag."""
        create = partial(self._client.chat.completions.create, model=self.model, messages=messages)
        if not self._is_reasoner:
            try:
                return await create(temperature=0, max_tokens=max_tokens)
            except openai.BadRequestError as error:
                is_about_limits = error.param in ("max_tokens", "temperature")
                if not (is_about_limits or "max_completion_tokens" in str(error)):
                    raise
        # A reasoning model takes no temperature, and its limit also covers its hidden thoughts.
        response = await create(max_completion_tokens=max_tokens + HIDDEN_TOKENS)
        self._is_reasoner = True
        return response
