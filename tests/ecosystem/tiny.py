"""A tokenizer and a language model that are built on the spot. Every word is a number, and is its own token."""

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

WORDS = 64
PAD, END = WORDS, WORDS + 1


def tokenizer():
    vocabulary = {str(word): word for word in range(WORDS)} | {"<pad>": PAD, "<end>": END}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    names = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>", model_input_names=names
    )


def language_model():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(
        LlamaConfig(vocab_size=WORDS + 2, **sizes, pad_token_id=PAD, eos_token_id=END, bos_token_id=None)
    )


def text(index):
    """Two to five words, of which the first is the index."""
    return " ".join(str((index + 7 * place) % WORDS) for place in range(2 + index % 4))
