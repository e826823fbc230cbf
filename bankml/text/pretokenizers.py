"""How each value of `tokenizer.ggml.pre` cuts text into the words that byte-level BPE then merges."""

from dataclasses import dataclass

from bankml.errors import BankmlError

# llama.cpp's character tables stop at Unicode 15.1, so to it these letters, digits and marks are symbols.
_SINCE_UNICODE_16 = (
    "\u0897\u1c89\u1c8a\ua7cb-\ua7cd\ua7da-\ua7dc\U000105c0-\U000105f3\U00010d40-\U00010d85"
    "\U00010ec2-\U00010efc\U00011380-\U000113e2\U000116d0-\U000116e3\U00011bc0-\U00011bf9\U00011f5a"
    "\U00013460-\U000143fa\U00016100-\U00016139\U00016d40-\U00016d79\U00018cff\U0001ccf0-\U0001ccf9"
    "\U0001e5d0-\U0001e5fa"
)
_LETTER, _DIGIT, _MARK = (rf"[\p{{{category}}}&&[^{_SINCE_UNICODE_16}]]" for category in "LNM")
_SPACES = r"\s+(?!\S)|\s+"
_GPT2 = rf"'(?:[stmd]|re|ve|ll)| ?{_LETTER}+| ?{_DIGIT}+| ?[^\s{_LETTER}{_DIGIT}]+|{_SPACES}"


def _llama3_pattern(max_digits: int, letters: str = _LETTER) -> str:
    # Cases are spelt out because (?i) would also take the long s, U+017F, which llama.cpp does not.
    return (
        r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
        rf"|[^\r\n{_LETTER}{_DIGIT}]?[{letters}]+|{_DIGIT}{{1,{max_digits}}}"
        rf"| ?[^\s{letters}{_DIGIT}]+[\r\n]*|\s*[\r\n]+|{_SPACES}"
    )


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each one cuts the pieces left by the one before
    ignore_merges: bool = False  # a word that is a token stays whole
    add_bos: bool = False  # unless the file says


_FAMILIES = {
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4 modern-bert "
    "roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": PreTokenizer((_GPT2,)),
    "starcoder smollm refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 lfm2 falcon3 falcon-h1 midm-2.0 jina-v5-nano": PreTokenizer(
        (_llama3_pattern(3),), ignore_merges=True, add_bos=True
    ),
    "dbrx smaug-bpe": PreTokenizer((_llama3_pattern(3),)),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open": PreTokenizer(
        (_llama3_pattern(1),)
    ),
    "qwen35": PreTokenizer((_llama3_pattern(1, _LETTER + _MARK),)),
}
PRE_TOKENIZERS = {name: family for names, family in _FAMILIES.items() for name in names.split()}


def pre_tokenizer_named(name: str) -> PreTokenizer:
    if not name:
        raise BankmlError(
            "the file does not name its pre-tokenizer (tokenizer.ggml.pre), and a guess would give wrong "
            "tokens; convert the model again with a current converter"
        )
    if name not in PRE_TOKENIZERS:
        raise BankmlError(
            f"pre-tokenizer {name!r} is not supported; these are: {', '.join(sorted(PRE_TOKENIZERS))}"
        )
    return PRE_TOKENIZERS[name]
