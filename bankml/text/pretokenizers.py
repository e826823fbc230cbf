"""How each value of `tokenizer.ggml.pre` cuts text into the words that byte-level BPE then merges."""

from dataclasses import dataclass

from bankml.errors import BankmlError, log

# llama.cpp's character tables stop at Unicode 15.1, so to it these letters, digits and marks have no class.
_SINCE_UNICODE_16 = (
    "\u0897\u1c89\u1c8a\ua7cb-\ua7cd\ua7da-\ua7dc\U000105c0-\U000105f3\U00010d40-\U00010d85"
    "\U00010ec2-\U00010efc\U00011380-\U000113e2\U000116d0-\U000116e3\U00011bc0-\U00011bf9\U00011f5a"
    "\U00013460-\U000143fa\U00016100-\U00016139\U00016d40-\U00016d79\U00018cff\U0001ccf0-\U0001ccf9"
    "\U0001e5d0-\U0001e5fa"
)
# Nor have these punctuation marks and symbols.
_SIGNS_SINCE_UNICODE_16 = (
    "\u1b4e\u1b4f\u1b7f\u2427-\u2429\u31e4\u31e5\U00010d6e-\U00010d8f\U000113d4-\U000113d8\U00011be1"
    "\U00016d6d-\U00016d6f\U0001cc00-\U0001ceb3\U0001e5ff\U0001f8b2-\U0001f8c1\U0001fa89-\U0001fa8f"
    "\U0001fabe\U0001fac6\U0001fadc-\U0001fadf\U0001fae9\U0001fbcb-\U0001fbef"
)
_LETTER, _DIGIT, _MARK = (rf"[\p{{{category}}}&&[^{_SINCE_UNICODE_16}]]" for category in "LNM")
_PUNCTUATION, _SYMBOL = (rf"[\p{{{category}}}&&[^{_SIGNS_SINCE_UNICODE_16}]]" for category in "PS")
_SPACES = r"\s+(?!\S)|\s+"
_GPT2 = rf"'(?:[stmd]|re|ve|ll)| ?{_LETTER}+| ?{_DIGIT}+| ?[^\s{_LETTER}{_DIGIT}]+|{_SPACES}"
# Cases are spelt out because (?i) would also take the long s, U+017F, which llama.cpp does not.
_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD, _SIGN = rf"[^\r\n{_LETTER}{_DIGIT}]?", rf"[^\s{_LETTER}{_DIGIT}]"
_LINES = rf"\s*[\r\n]+|{_SPACES}"
_UP_TO_3_DIGITS = f"{_DIGIT}{{1,3}}"
_THOUSANDS = rf"(?<!{_DIGIT}){_DIGIT}{{1,2}}(?=(?:{_DIGIT}{{3}})*(?!{_DIGIT}))|{_DIGIT}{{3}}"
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"


def _words(digits: str, letters: str = _LETTER, signs: str = rf"{_SIGN}+[\r\n]*") -> str:
    """Llama 3's pattern, and its variations."""
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?{signs}|{_LINES}"


def _cased_words(digits: str, ending: str = "") -> str:
    """Tekken's and GPT-4o's. llama.cpp knows the case of ASCII letters only, and takes others for either."""
    upper, lower = (f"[{_LETTER}{_MARK}&&[^{other}]]" for other in ("a-z", "A-Z"))
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?{_SIGN}+[\r\n/]*|{_LINES}"


_LLAMA3, _GPT4O = _words(_UP_TO_3_DIGITS), _cased_words(_UP_TO_3_DIGITS, f"(?:{_CONTRACTION})?")
_DEEPSEEK_SCRIPTS = "[\u0800-\u9fa5\uac00-\ud7ff&&\\S]+"
_DEEPSEEK = (
    r"[\r\n]",
    # The cased letters, less those that DeepSeek's own list leaves out.
    "\\s?[\\p{Lu}\\p{Ll}\\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab68"
    "\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U0001df2a]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+",
    r"(?<!\s)\s++\z",
    _DEEPSEEK_SCRIPTS,
    f"{_DIGIT}+",
)
_DEEPSEEK3 = (
    _UP_TO_3_DIGITS,
    "[\u3040-\u30ff\u4e00-\u9fa5]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n{_LETTER}{_PUNCTUATION}{_SYMBOL}]?[{_LETTER}{_MARK}]+"
    rf"| ?[{_PUNCTUATION}{_SYMBOL}]+[\r\n]*|{_LINES}",
)


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each one cuts the pieces left by the one before
    ignore_merges: bool = False  # a word that is a token stays whole
    add_bos: bool = False  # unless the file says
    default_bos: int = 11  # likewise


_FAMILIES = {
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4 modern-bert "
    "roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": PreTokenizer((_GPT2,)),
    "starcoder smollm refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 lfm2 falcon3 falcon-h1 midm-2.0 jina-v5-nano": PreTokenizer(
        (_LLAMA3,), ignore_merges=True, add_bos=True
    ),
    "dbrx smaug-bpe": PreTokenizer((_LLAMA3,)),
    "chatglm-bpe": PreTokenizer((_LLAMA3,), default_bos=-1),
    "glm4 glm5": PreTokenizer((_LLAMA3,), ignore_merges=True, default_bos=-1),
    "minicpm5": PreTokenizer((_UP_TO_3_DIGITS, _LLAMA3), ignore_merges=True),
    "k2-horizon": PreTokenizer((_words(_UP_TO_3_DIGITS, f"{_LETTER}{_MARK}\u200c\u200d"),)),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open grok-2 "
    "bailingmoe bailingmoe2 llada-moe": PreTokenizer((_words(_DIGIT),)),
    "qwen35": PreTokenizer((_words(_DIGIT, _LETTER + _MARK, rf"[^\s{_LETTER}{_MARK}{_DIGIT}]+[\r\n]*"),)),
    "seed-coder": PreTokenizer((_words(_DIGIT, signs=f"{_SIGN}+"),)),
    "laguna": PreTokenizer((r"\n+", _words(_DIGIT))),
    "ufakzeka": PreTokenizer((_words(_DIGIT).removeprefix(f"{_CONTRACTION}|"),)),
    "tekken pixtral": PreTokenizer((_cased_words(_DIGIT),), ignore_merges=True, add_bos=True),
    "tekken-num3": PreTokenizer((_cased_words(_THOUSANDS),), ignore_merges=True, add_bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizer((_GPT4O,)),
    "granite-embed-multi-97m": PreTokenizer((_GPT4O,), ignore_merges=True),
    "inkling2": PreTokenizer((_GPT4O,), ignore_merges=True, default_bos=-1),
    "deepseek-llm": PreTokenizer(_DEEPSEEK),
    "deepseek-coder": PreTokenizer(
        (r"[\r\n]", rf"\s?{_LETTER}+", rf"\s?{_PUNCTUATION}+", _DEEPSEEK_SCRIPTS, _DIGIT)
    ),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": PreTokenizer(_DEEPSEEK3),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
    "falcon": PreTokenizer((f"[{_PUNCTUATION}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "default": PreTokenizer((f"[{_PUNCTUATION}$+<=>^~|]+", _GPT2, f"{_DIGIT}+", "[0-9]{3}")),
}
PRE_TOKENIZERS = {name: family for names, family in _FAMILIES.items() for name in names.split()}


def pre_tokenizer_named(name: str) -> PreTokenizer:
    if not name:
        log.warning(
            "the file does not name its pre-tokenizer (tokenizer.ggml.pre), so it gets llama.cpp's default, "
            "which may not be the one that it was trained with; a current converter names it"
        )
        return PRE_TOKENIZERS["default"]
    if name not in PRE_TOKENIZERS:
        raise BankmlError(
            f"pre-tokenizer {name!r} is not supported; these are: {', '.join(sorted(PRE_TOKENIZERS))}"
        )
    return PRE_TOKENIZERS[name]
