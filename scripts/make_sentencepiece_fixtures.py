"""Writes the tokenizers of test/fixtures that have a tokenizer.model and no tokenizer.json, with Python's ids.

    pip install -r scripts/requirements.txt && python scripts/make_sentencepiece_fixtures.py
"""

import io

import sentencepiece
from make_fixtures import CORPUS, FIXTURES, MESSAGES, TEXTS, TURN_TEMPLATE, VOCAB_SIZE, write_json
from transformers import AddedToken, PreTrainedTokenizer

PLACEHOLDERS = {"[UNUSED_TOKEN_1]": "<|im_end|>", "[UNUSED_TOKEN_2]": "<|im_start|>"}
NAMED = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


class Reference(PreTrainedTokenizer):
    """transformers finds the added tokens, and SentencePiece does the rest."""

    def __init__(self, pieces, **settings):
        self.pieces = pieces
        super().__init__(**settings)

    @property
    def vocab_size(self):
        return len(self.pieces)

    def get_vocab(self):
        return {self.pieces.id_to_piece(index): index for index in range(len(self.pieces))} | self.added_tokens_encoder

    def _tokenize(self, text):
        return self.pieces.encode(text, out_type=str)

    def _convert_token_to_id(self, token):
        return self.pieces.piece_to_id(token)


def write_tokenizer(name, tokenizer_class, add_dummy_prefix):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCAB_SIZE,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=add_dummy_prefix,
        user_defined_symbols=["\n", "▁▁", *PLACEHOLDERS],
        minloglevel=2,
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    added = {pieces.piece_to_id(piece): token for piece, token in PLACEHOLDERS.items()}
    config = NAMED | {"tokenizer_class": tokenizer_class, "chat_template": "{{ bos_token }}" + TURN_TEMPLATE}
    folder = FIXTURES / "tokenizers" / name
    decoder = {index: {"content": token, "special": True} for index, token in added.items()}
    write_json(folder / "tokenizer_config.json", config | {"added_tokens_decoder": decoder})
    (folder / "tokenizer.model").write_bytes(model.getvalue())

    tokens = {index: AddedToken(token, special=True, normalized=False) for index, token in added.items()}
    reference = Reference(pieces, added_tokens_decoder=tokens, chat_template=config["chat_template"], **NAMED)
    cases = []
    for text in TEXTS:
        ids = reference.encode(text, add_special_tokens=False)
        decoded = pieces.decode([index for index in ids if index not in added])
        cases.append({"text": text, "ids": [pieces.bos_id(), *ids], "bareIds": ids, "decoded": decoded})
    chat_ids = reference.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    expected = {"eosTokenId": pieces.eos_id(), "cases": cases, "messages": MESSAGES, "chatIds": chat_ids}
    write_json(folder / "expected.json", expected)


if __name__ == "__main__":
    write_tokenizer("internlm2-pieces", "InternLM2Tokenizer", add_dummy_prefix=False)
    write_tokenizer("llama-pieces", "LlamaTokenizer", add_dummy_prefix=True)
