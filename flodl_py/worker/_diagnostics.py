"""Take paths and secrets out of a message before it is logged or sent. Standard library only."""

import re

from flodl_py.errors import ConfigError

_SECRET_KEY = r"""
    (?: token | password | secret | (?:api|access|secret)[_-]?key | credential | authorization
      | salt )
"""
_SCHEME = r"(?: bearer | basic ) [ \t]+"

# Whatever follows a secret key. An unclosed quote or a nested bracket hides the rest of its line.
_VALUE = r"""
    (?: (?: b (?=["']) )? (?P<quote> \\?["'] ) (?P<quoted_scheme> {scheme} )?
            (?: (?!(?P=quote)) (?: \\. | . ) )*+ (?P<close> (?P=quote) )?
      | \[ [^\[\]\n]*+ \] | \{{ [^{{}}\n]*+ \}} | [\[{{] .*+
      | (?P<scheme> {scheme} )? (?: ["'] [^"'\n]*+ ["'] | {bare} ) )
"""
# Punctuation may be part of a secret, so it ends one only where a word or a field ends too.
_BARE_VALUE = r"""(?: [^\s,;&)\]}"']++ | [,;&)\]}"']++ (?! \s | $ | [\w-]++ ["']? [=:] ) )++"""

_SECRET = re.compile(
    rf"""
    (?P<lead> authorization [ \t]* [=:] [ \t]* (?: token | negotiate ) [ \t]+
            | {_SECRET_KEY} (?: \\?["'] )? [ \t]* (?: =>? | :(?!:)=? ) (?: \s++ (?=["']) | [ \t]* )
            | (?<![\w-]) --[\w-]*? {_SECRET_KEY} (?: [ \t]+ | ["'],[ ]* ) (?![ \t]|--)
            | (?<![\w-]) (?= {_SCHEME} ) )
    {_VALUE.format(scheme=_SCHEME, bare=_BARE_VALUE)}
    """,
    re.IGNORECASE | re.VERBOSE,
)

_PATH_START = r"(?: file:/ | /(?![\s*]) | \\\\ | [a-z]:[\\/] )"
# As in a compiler's -I/usr/include, and not in -Isrc/include or -h/--help.
_FLAG = r"- (?: [a-z] | i (?: system | quote | dirafter | sysroot | nclude ) | rpath ) (?! /- )"
_URL_OR_PATH = re.compile(
    rf"""
      (?P<url> (?<![\w+.-]) (?!file:) [a-z][a-z0-9+.-]++ :// [^\s"'`<>]*+ )
    | (?P<quote> ["'`] ) (?P<quoted_flag> {_FLAG} )?? {_PATH_START}
        (?: (?!(?P=quote)) . )++ (?P=quote)
    | (?<![\w.~/\\)\]}}-]) (?P<flag> {_FLAG} )?? {_PATH_START}
        [^\s"'`,;)\]}}>]* [^\s"'`,;)\]}}>.:]
    """,
    re.IGNORECASE | re.VERBOSE,
)
_URL_PASSWORD = re.compile(r"(://[^/:@]*:)[^/]+(?=@)")


def sanitize_diagnostic(text: str) -> str:
    """Replace absolute paths with `<path>` and the values of secret keys with `<redacted>`.

    URLs and relative paths stay, less any secret inside them. This is a filter for honest
    mistakes: a secret that no key or scheme announces cannot be recognised.
    """
    if not isinstance(text, str):
        raise ConfigError(f"sanitize_diagnostic takes a str, got {type(text).__name__}")
    return _SECRET.sub(_hide_secret, _URL_OR_PATH.sub(_hide_path, text))


def _hide_secret(match: re.Match[str]) -> str:
    lead, quote, quoted_scheme, close, scheme = match.groups(default="")
    return f"{lead}{quote}{quoted_scheme}{scheme}<redacted>{close}"


def _hide_path(match: re.Match[str]) -> str:
    if match["url"]:
        return _URL_PASSWORD.sub(r"\1<redacted>", match["url"])
    _, quote, quoted_flag, flag = match.groups(default="")
    return f"{quote}{quoted_flag}{flag}<path>{quote}"
