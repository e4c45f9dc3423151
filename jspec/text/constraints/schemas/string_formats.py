"""The values of `format` that are kept to. The standard makes any other a comment."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class StringFormat:
    """Two bounds on a format, since validators disagree at its edges.

    Every string that `written` allows is valid. `outline` is found in every valid string, so one without it is invalid.
    """

    written: dict[str, Any]
    outline: str = ""


def _whole(pattern: str, outline: str = "", **keywords: Any) -> StringFormat:
    return StringFormat({"pattern": f"^(?:{pattern})$", **keywords}, outline)


def _uuid(version: int) -> StringFormat:
    return _whole(f"{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-[89abAB]{HEX}{{3}}-{HEX}{{12}}")


HEX = "[0-9a-fA-F]"
# Python's dates have no year 0, and its times no leap second.
YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
LEAP_YEAR = f"(?:[0-9]{{2}}{FOURTH}|{FOURTH}00)"
DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
DATE = f"(?:{YEAR}-{DAY}|{LEAP_YEAR}-02-29)"
MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
TIME = rf"{MINUTE}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{MINUTE})"

# Few enough digits that any sum of them fits in a timedelta.
COUNT = "[0-9]{1,5}"
DAYS = f"(?:{COUNT}Y(?:{COUNT}M(?:{COUNT}D)?)?|{COUNT}M(?:{COUNT}D)?|{COUNT}D)"
HOURS = f"T(?:{COUNT}H(?:{COUNT}M(?:{COUNT}S)?)?|{COUNT}M(?:{COUNT}S)?|[0-9]{{1,8}}S)"

# Two hyphens in a row may begin Punycode, which would have to decode.
LABEL = "[a-zA-Z0-9](?:-?[a-zA-Z0-9]){0,30}"
HOST = rf"(?:{LABEL}\.){{0,6}}[a-zA-Z](?:-?[a-zA-Z0-9]){{0,30}}"
ATOM = "[a-zA-Z0-9_%+'-]+"
EMAIL = rf"{ATOM}(?:\.{ATOM})*@(?:[a-zA-Z0-9](?:-?[a-zA-Z0-9])*\.)+[a-zA-Z]{{2,24}}"
OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
IPV4 = rf"{OCTET}(?:\.{OCTET}){{3}}"

SEGMENT_CHARACTER = f"(?:[a-zA-Z0-9._~!$&'()*+,;=@-]|%{HEX}{{2}})"
PATH_CHARACTER = f"(?:{SEGMENT_CHARACTER}|:)"
PATH = f"(?:/{PATH_CHARACTER}*)*"
QUERY = rf"(?:\?(?:{PATH_CHARACTER}|[/?])*)?(?:#(?:{PATH_CHARACTER}|[/?])*)?"
AUTHORITY = "//(?:[a-zA-Z0-9._~:-]+@)?[a-zA-Z0-9._~-]+(?::[0-9]{1,4}|:[1-5][0-9]{4})?"
SCHEME = "[a-zA-Z][a-zA-Z0-9+.-]*:"
URI = f"{SCHEME}(?:{AUTHORITY}{PATH}|(?:///|/)?{PATH_CHARACTER}+{PATH}){QUERY}"
RELATIVE_URI = f"(?:{AUTHORITY}{PATH}|/(?:{PATH_CHARACTER}+{PATH})?|{SEGMENT_CHARACTER}+{PATH})?{QUERY}"
POINTER = "(?:/(?:[^/~]|~[01])*)*"
VARIABLES = r"\{[+#./;?&]?[a-zA-Z0-9_]+\*?(?:,[a-zA-Z0-9_]+\*?)*\}"
REGEX_ATOM = r"(?:[a-zA-Z0-9 _,:/@=.-]|\\[dwsDWS.+*?()/]|\[\^?(?:a-z|A-Z|0-9|[a-zA-Z0-9_. ]|\\[dws.])+-?\])"
REGEX_TERM = rf"{REGEX_ATOM}(?:[*+?]|\{{[0-9]{{1,2}}\}})?"
BASE64 = "[a-zA-Z0-9+/]"

FORMATS = {
    "date": _whole(DATE, "^[0-9]{4}-[0-9]{2}-[0-9]{2}$"),
    "time": _whole(TIME, "^[0-9]{2}:[0-9]{2}:"),
    "date-time": _whole(f"{DATE}T{TIME}", "^[0-9]{4}-[0-9]{2}-[0-9]{2}[Tt ]"),
    "duration": _whole(f"P(?:{DAYS}(?:{HOURS})?|{HOURS}|{COUNT}W)", "^[+-]?[Pp]"),
    "email": _whole(EMAIL, "@"),
    "idn-email": _whole(EMAIL, "@"),
    "hostname": _whole(HOST, "^[^:/@ ]+$", maxLength=253),
    "idn-hostname": _whole(HOST, "^[^:/@ ]+$", maxLength=253),
    "ipv4": _whole(IPV4, r"^[0-9]+(?:\.[0-9]+){3}$"),
    "ipv6": StringFormat({"format": "ipv6"}, "^[0-9a-fA-F]*:[0-9a-fA-F]*:"),
    "uri": _whole(URI, f"^{SCHEME}"),
    "iri": _whole(URI, f"^{SCHEME}"),
    "uri-reference": _whole(f"{URI}|{RELATIVE_URI}"),
    "iri-reference": _whole(f"{URI}|{RELATIVE_URI}"),
    "uri-template": _whole(f"(?:[a-zA-Z0-9._~!$&()*+,;=@:/?#-]|%{HEX}{{2}}|{VARIABLES})*"),
    "json-pointer": _whole(POINTER, "^/|^$"),
    "relative-json-pointer": _whole(f"(?:0|[1-9]{{1,4}})(?:#|{POINTER})", "^[0-9]"),
    "regex": _whole(rf"\^?(?:{REGEX_TERM}|\||\((?:{REGEX_TERM}|\|)+\)[*+?]?)*\$?"),
    "uuid": _whole(f"{HEX}{{8}}(?:-{HEX}{{4}}){{3}}-{HEX}{{12}}", f"^{HEX}{{8}}-"),
    # pydantic's own, from here on.
    **{f"uuid{version}": _uuid(version) for version in range(1, 9)},
    "ipvanyaddress": StringFormat({"anyOf": [{"pattern": f"^{IPV4}$"}, {"format": "ipv6"}]}),
    "ipv4interface": _whole(f"{IPV4}/(?:3[0-2]|[12]?[0-9])"),
    "base64": _whole(f"(?:{BASE64}{{4}})*(?:{BASE64}[AQgw]==|{BASE64}{{2}}[AEIMQUYcgkosw048]=)?"),
}

# pydantic would check these, so they are no mere comments.
REFUSED_FORMATS = {
    "ipv4network",
    "ipv6network",
    "ipvanynetwork",
    "ipv6interface",
    "ipvanyinterface",
    "name-email",
    "multi-host-uri",
    "json-string",
    "base64url",
    "fraction",
}
