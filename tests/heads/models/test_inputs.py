"""What a model is given: options that it would ignore, caches, and a dict of features."""

import pytest
import torch
import transformers
from heads import tiny
from torch.testing import assert_close

import headwise


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": [1]}, "would ignore heads=; .*headwise.ablate"),
        ({"do_sample": True, "generate": 2}, "would ignore do_sample=; .*headwise.observe"),
        ({"score_mod": max}, "headwise.edit"),
        ({"mask": torch.ones(3, 3).bool()}, "headwise.edit"),
        ({"bias": torch.ones(3, 3)}, "headwise.edit"),
        ({"alibi": torch.ones(4)}, "headwise.edit"),
        ({"colour": "red"}, "would ignore colour=; leave it out"),
    ],
)
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_an_option_that_would_be_ignored_is_refused(kind, options, message):
    with pytest.raises(TypeError, match=message):
        headwise.survey(tiny.build(kind), input_ids=tiny.ids(1, 3), **options)


def test_what_a_model_reads_or_a_tokenizer_adds_is_taken():
    ids = tiny.ids(1, 3)
    given = {"token_type_ids": 0 * ids, "output_hidden_states": True, "return_dict": True}
    assert headwise.survey(tiny.build("llama"), input_ids=ids, **given).output.hidden_states


@pytest.mark.parametrize("with_gradients", [False, True])
def test_a_given_cache_is_left_as_it_was(with_gradients):
    model, ids = tiny.build("llama"), tiny.ids(1, 6)
    with torch.set_grad_enabled(with_gradients):
        cache = model(ids[:, :4]).past_key_values
    later = {"input_ids": ids[:, 4:], "past_key_values": cache}
    found = headwise.survey(model, **later)
    with headwise.ablate(model, "0.0", "mean", later):
        assert cache.get_seq_length() == 4
    assert found.output.past_key_values.get_seq_length() == 6
    assert_close(found.output.logits, model(ids).logits[:, 4:], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["SentenceTransformer", "CrossEncoder"])
@torch.no_grad()
def test_models_of_sentence_transformers(kind, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    config = tiny.build("bert").config
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path)
    tiny.tokenizer(specials=True).save_pretrained(tmp_path)
    model = getattr(library, kind)(str(tmp_path), model_kwargs={"attn_implementation": "eager"})
    texts = ["a ferry", "a"] if kind == "SentenceTransformer" else [("a", "ferry"), ("a", "b")]
    features = model.preprocess(texts)
    given = {name: features[name] for name in ("input_ids", "attention_mask")}
    inner, names = model.transformers_model.eval(), set(features)
    expected = inner(**given, output_attentions=True).attentions[1]
    expected = expected * given["attention_mask"][:, None, :, None]
    for inputs in features, given, {"input": features}:
        found = headwise.survey(model, **inputs)
        assert_close(found.layers[1].weights(), expected)
    assert set(features) == names
    assert_close(found.layers[1].scores, headwise.survey(inner, **given).layers[1].scores)
    assert found._repr_html_() and len(headwise.survey(model).layers) == 2

    def metric(output):
        return output["sentence_embedding" if kind == "SentenceTransformer" else "scores"][0, 0]

    with headwise.ablate(model, "1.2"):
        ablated = metric(model(dict(features)))
    effect = headwise.attribute(model, metric, features, layers=1)[0][2]
    assert_close(effect, ablated - metric(model(dict(features))))
