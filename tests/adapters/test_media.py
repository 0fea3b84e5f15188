import base64
import pickle
from dataclasses import dataclass

import pytest
from pydantic import BaseModel
from support.prompts import build_chat, build_system_prompt

from declaim import Audio, ChatAdapter, Example, File, History, Image, InputError, JSONAdapter, Predict, SignatureError

PNG = b"\x89PNG\r\n\x1a\n" + bytes(8)
WAV = b"RIFF\0\0\0\0WAVEfmt " + bytes(8)
PDF = b"%PDF-1.7\n"
ENCODED = base64.b64encode(PNG).decode()
URL = "https://example.invalid/cat.png"

for_each_adapter = pytest.mark.parametrize("adapter", [JSONAdapter(), ChatAdapter()], ids=repr)


def get_media_parts(message):
    return [part for part in message["content"] if part["type"] != "text"]


@pytest.mark.parametrize(
    ("media_class", "content", "mime_type"),
    [(Image, PNG, "image/png"), (Audio, WAV, "audio/wav"), (File, PDF, "application/pdf")],
)
def test_mime_type_detection_prefers_content_to_extension(media_class, content, mime_type, tmp_path):
    path = tmp_path / "misnamed.jpg"
    path.write_bytes(content)
    for media in (
        media_class(content),
        media_class.from_bytes(content),
        media_class(path),
        media_class.from_path(str(path)),
    ):
        assert (media.mime_type, base64.b64decode(media.data)) == (mime_type, content)


def test_url_is_forwarded_and_data_uri_is_decoded():
    assert get_media_parts(build_chat("photo: Image -> a", photo=Image.from_url(URL))[-1]) == [
        {"type": "image", "mime_type": "image/png", "url": URL}
    ]
    assert Image(f"data:image/png;base64,{ENCODED}") == Image(PNG)


@pytest.mark.parametrize(
    ("create_media", "expected_message"),
    [
        (lambda: Image("cat.png"), "from_path"),
        (lambda: Image(url="file:///cat.png"), "from_path"),
        (lambda: Image.from_path("no/such.png"), "cannot be read"),
        (lambda: Image(b""), "empty"),
        (lambda: Image(b"hello"), "mime_type="),
        (lambda: Image(PDF), "does not accept application/pdf"),
        (lambda: Image(data="not base64!"), "not base64"),
        (lambda: Image(), "either"),
        (lambda: Audio(3), "got int"),
    ],
)
def test_invalid_media_is_rejected(create_media, expected_message):
    with pytest.raises(InputError, match=expected_message):
        create_media()


@pytest.mark.parametrize("media_class", ["Image", "Audio", "File"])
def test_plain_string_is_never_opened_or_fetched(media_class, tmp_path):
    path = tmp_path / "cat.png"
    path.write_bytes(PNG)
    for text in (str(path), URL):
        with pytest.raises(InputError, match="never opened or fetched"):
            build_chat(f"item: {media_class} -> a", item=text)
        with pytest.raises(InputError, match="never opened or fetched"):
            Predict(f"item: {media_class} -> a", demos=[{"item": text, "a": "x"}])
        assert build_chat(f"item: {media_class} | str -> a", item=text)[-1]["content"] == f"item: {text}"


@for_each_adapter
def test_nested_media_become_content_parts(adapter):
    class Listing(BaseModel):
        photos: list[Image]

    inputs = {"listing": Listing(photos=[Image(PNG), Image(URL)]), "clip": Audio(WAV), "extra": {"deed": File(PDF)}}
    turn = build_chat("listing: Listing, clip: Audio | None, extra: dict -> a", adapter, **inputs)[-1]
    assert [part["type"] for part in get_media_parts(turn)] == ["image", "image", "audio", "file"]
    text = turn["content"][0]["text"]
    assert all(tag in text for tag in ("<image 1>", "<image 2>", "<audio 3>", "<file 4>")) and ENCODED not in text


@for_each_adapter
def test_demos_include_media_and_system_turn_omits_media_fields(adapter):
    messages = build_chat("photo: Image -> a", adapter, [{"photo": Image(PNG), "a": "x"}], photo=Image(URL))
    assert get_media_parts(messages[1])[0]["data"] == ENCODED
    assert "mime_type" not in messages[0]["content"]


def test_media_round_trip_through_state_and_pickle_and_repr_omits_data(tmp_path):
    Predict("photo: Image -> a", demos=[{"photo": Image(PNG), "a": "x"}]).save(tmp_path / "state.json")
    assert Predict("photo: Image -> a").load(tmp_path / "state.json").demos[0]["photo"] == Image(PNG)
    assert pickle.loads(pickle.dumps(Image(PNG))) == Image(PNG)
    assert repr(Image(PNG)) == "Image(mime_type='image/png', size=16)"


CHAT_SIGNATURE = "question, history: History -> answer: int"


@for_each_adapter
def test_history_is_formatted_as_demos_and_follows_them(adapter):
    first = {"question": "1+1?", "answer": 2}
    second = Example(question="And 1?", answer=3)
    messages_with_history = build_chat(
        CHAT_SIGNATURE, adapter, [first], question="q", history=History(messages=[second])
    )
    assert messages_with_history == build_chat(
        CHAT_SIGNATURE, adapter, [first, second], question="q", history=History(messages=[])
    )
    assert [message["role"] for message in messages_with_history] == ["system", *["user", "assistant"] * 2, "user"]
    assert "messages" not in build_system_prompt(CHAT_SIGNATURE, adapter, question="q", history=History())


def test_history_can_be_optional_and_contain_media():
    signature = "photo: Image, history: History | None = None -> answer"
    assert len(build_chat(signature, photo=Image(URL))) == 2
    messages = build_chat(signature, photo=Image(URL), history=History(messages=[{"photo": Image(PNG), "answer": "a"}]))
    assert get_media_parts(messages[1])[0]["data"] == ENCODED


@pytest.mark.parametrize(
    ("message", "expected_message"),
    [({"role": "user", "content": "hi"}, "question, answer"), ({"question": "q", "answer": "many"}, "answer")],
)
def test_invalid_history_message_is_rejected(message, expected_message):
    with pytest.raises(InputError, match=expected_message) as caught:
        build_chat(CHAT_SIGNATURE, question="q", history=History(messages=[message]))
    assert [failure.path for failure in caught.value.failures] == ["history.messages"]


def test_media_nested_in_output_is_rejected():
    class Page(BaseModel):
        pictures: list[Image]
        next: Page | None = None

    @dataclass
    class Book:
        first: Page

    with pytest.raises(SignatureError, match="Image is an input-only type"):
        Predict("title -> book: Book")


def test_media_encoding_variants_are_normalized(tmp_path):
    assert Image(data=base64.encodebytes(PNG * 9).decode()) == Image(PNG * 9)
    assert Image(f"data:image/jpeg;base64,{ENCODED}").mime_type == "image/png"
    assert Audio(WAV.replace(b"fmt ", b"JUNK")).mime_type == "audio/wav"
    assert Audio(data="AAAA", audio_format="mp3").mime_type == "audio/mpeg"
    with pytest.raises(InputError, match="not recognised"):
        File.from_bytes(b"\x1f\x8b\x08", filename="notes.txt.gz")
