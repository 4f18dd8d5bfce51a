"""Private buckets, on a local server that verifies signatures. All credentials are made up."""

import json
import logging
import multiprocessing
import operator
import os
import pickle
import subprocess
import sys
import threading
import traceback
from datetime import UTC, datetime, timedelta

import pytest

import tasnir_a2d2 as ta
from devkit.storage import File
from devkit.storage import s3 as client
from devkit.storage.locations import store_at

KEY, SECRET, TOKEN = "MADEUPKEY", "made/up+secret", "made-up-token"
DRIVE = ta.synthetic.DRIVE_SCENE


@pytest.fixture
def private(s3):
    """A bucket that only the user KEY may list and read."""
    s3.users[KEY] = SECRET, TOKEN
    s3.allows = lambda user, action, path: user is not None
    return s3.put("secret", {"file": b"0123456789"}, acl="private")


@pytest.fixture
def private_a2d2(private, s3, published):
    return s3.put("secret-a2d2", published, acl="private")


@pytest.fixture
def log_in(monkeypatch):
    def set_variables(key=KEY, secret=SECRET, token=TOKEN):
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
        monkeypatch.setenv("AWS_SESSION_TOKEN", token)

    return set_variables


@pytest.fixture
def profile(monkeypatch, tmp_path):
    """Writes the settings of the profile that AWS_PROFILE names."""

    def write(text):
        (tmp_path / "config").write_text(f"[profile lab]\n{text}\n")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.setenv("AWS_PROFILE", "lab")

    return write


def keys(key=KEY, secret=SECRET, token=TOKEN):
    return f"aws_access_key_id={key}\naws_secret_access_key={secret}\naws_session_token={token}\n"


def read(url, path="file"):
    return File(store_at(url), path).read()


def has_secret(text):
    return SECRET in text or TOKEN in text


def refusal(url):
    with pytest.raises(ta.DataError) as caught:
        read(url)
    assert not has_secret("".join(traceback.format_exception(caught.value)))
    assert str(caught.value).startswith(url)
    return str(caught.value)


def test_no_test_can_find_real_credentials():
    session = pytest.importorskip("botocore.session").Session()
    assert os.environ["AWS_EC2_METADATA_DISABLED"] == "true"
    assert (session.available_profiles, session.get_credentials()) == ([], None)


def test_a_private_bucket_gives_what_its_folder_does(private_a2d2, s3, log_in, data, contents):
    log_in()
    assert contents(ta.open(private_a2d2)[-2:]) == contents(ta.open(data)[-2:])
    assert s3.asked.count(None) <= 1 + 8  # one listing, and the first read of each thread


def test_signing_is_remembered_for_listing_and_for_reading(private, s3, log_in):
    log_in()
    assert read(private) == read(private) == b"0123456789"
    assert s3.asked == [None, KEY, None, KEY, KEY, KEY, KEY, KEY]


@pytest.mark.parametrize("name", ["a b", "1+1", "données/日本", "100%25", "a~*'(=&?#;,@:)"])
def test_odd_keys_and_ranges_are_signed_correctly(private, s3, log_in, name):
    log_in()
    url = s3.put("secret-odd", {f"{name}/{name}": b"0123456789"}, acl="private")
    store = store_at(f"{url}/{name}")
    assert store.has(name)
    with store.open(name) as stream:
        stream.seek(4)
        assert stream.read(3) == b"456"
    assert s3.fetched[-1][1] == 4


def test_later_pages_of_a_listing_are_signed(private, s3, log_in, monkeypatch):
    log_in()
    monkeypatch.setattr(client, "_PAGE_SIZE", 1)
    url = s3.put("secret-pages", dict.fromkeys(["a +", "b é", "c"], b"x"), acl="private")
    assert list(store_at(url).walk()) == [("", ["a +", "b é", "c"])]


def test_public_buckets_need_neither_botocore_nor_valid_credentials(mirror, s3, log_in):
    log_in(key="STALE")
    code = (
        "import sys; from devkit.storage.locations import store_at;"
        f"store_at('{mirror}').read('LICENSE.txt', 99);"
        f"store_at('{s3.put('open', {'file': b'x'})}').read('file', 99);"
        "assert 'botocore' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    assert s3.asked == [None] * 6


def test_audis_bucket_stays_anonymous_even_if_it_refuses(private, mirror, s3, log_in):
    log_in()
    assert "Audi's bucket is public" in refusal(mirror)
    assert s3.asked == [None]


def test_a_public_listing_with_some_private_files(private, s3, log_in):
    s3.allows = lambda user, action, path: True
    s3.put("secret", {"public": b"x"})
    log_in(secret="stale")
    assert "s3:GetObject" in refusal(private)
    assert read(private, "public") == b"x"
    log_in()
    assert read(private) == b"0123456789"
    s3.users.clear()  # the key is revoked after signing was remembered
    assert read(private, "public") == b"x"


def test_a_private_listing_with_files_that_only_the_public_may_read(private, s3, log_in):
    log_in()
    s3.allows = lambda user, action, path: (user is not None) == (action == "list")
    assert read(s3.put("secret-list", {"file": b"x"})) == b"x"
    assert s3.asked == [None, KEY, None, None]


def test_rights_to_one_folder_are_enough(private_a2d2, s3, log_in):
    log_in()
    s3.allows = lambda user, action, path: user and "camera_lidar/" in path
    assert ta.open(f"{private_a2d2}/camera_lidar").select(scene=DRIVE)[0].image().size


def test_a_missing_file_is_not_blamed_on_the_credentials(private, log_in):
    log_in()
    with pytest.raises(ta.DataError, match="absent: does not exist"):
        read(private, "absent")


def test_without_credentials_the_error_gives_a_remedy_that_works(private, log_in):
    for _ in range(2):
        assert "no usable AWS credentials were found" in (message := refusal(private))
        assert "AWS_PROFILE" in message
    log_in()
    assert read(private)


def test_without_the_extra_the_error_gives_the_install_line(private, monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore.auth", None)
    assert "pip install '.[s3]'" in refusal(private)


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"key": "OTHER"}, "InvalidAccessKeyId"),
        ({"secret": SECRET + "x"}, "SignatureDoesNotMatch"),
        ({"token": TOKEN + "x"}, "ExpiredToken"),
        ({"token": TOKEN + "\n"}, "line break"),
        ({"secret": ""}, "AWS_SECRET_ACCESS_KEY"),
    ],
)
def test_wrong_credentials_are_explained_and_not_shown(private, log_in, wrong, cause):
    log_in(**wrong)
    assert cause in refusal(private)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (f"{SECRET}\n", "Unable to parse config file"),
        (f"credential_process = {sys.executable} -c 'exit(\"{SECRET}\")'", "CredentialRetrieval"),
    ],
)
def test_a_broken_profile_is_explained_and_not_shown(private, profile, settings, cause):
    profile(settings)
    assert cause in refusal(private)


def test_keys_that_were_replaced_in_the_profile_are_read_again(private, s3, profile):
    profile(keys())
    assert read(private)
    s3.users[KEY] = SECRET, "newer"
    profile(keys(token="newer"))
    assert read(private)


def test_credentials_are_refreshed_before_they_expire(private, s3, profile, tmp_path):
    def issue(key, minutes):
        s3.users[key] = SECRET, TOKEN
        end = (datetime.now(UTC) + timedelta(minutes=minutes)).isoformat()
        fields = {"AccessKeyId": key, "SecretAccessKey": SECRET, "SessionToken": TOKEN}
        file.write_text(json.dumps({"Version": 1, "Expiration": end, **fields}))

    file = tmp_path / "issued.json"
    profile(f"credential_process = {sys.executable} -c 'print(open(\"{file}\").read())'")
    issue("FIRST", minutes=5)
    store = store_at(private)
    issue("SECOND", minutes=60)
    assert store.has("file")
    assert s3.asked == [None, "FIRST", "SECOND"]


def test_a_role_is_assumed_and_nothing_secret_is_logged(private, s3, profile, caplog):
    answer = (
        f"<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>{KEY}</AccessKeyId>"
        f"<SecretAccessKey>{SECRET}</SecretAccessKey><SessionToken>{TOKEN}</SessionToken>"
        "<Expiration>2999-01-01T00:00:00Z</Expiration>"
        "</Credentials></AssumeRoleResult></AssumeRoleResponse>"
    )

    def token_service(environ):
        if environ["REQUEST_METHOD"] == "POST":
            environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))
            return "200 OK", [], answer
        return None

    s3.intercept = token_service
    role = "role_arn = arn:aws:iam::123456789012:role/reader\nsource_profile = base"
    profile(f"{role}\n[profile base]\n{keys('BASE', 'other', 'other')}")
    with caplog.at_level(logging.DEBUG):
        assert read(private)
        logging.getLogger("botocore.auth").debug("the user's own use")
    logged = [r.getMessage() for r in caplog.records if r.thread == threading.get_ident()]
    assert "the user's own use" in logged
    assert not has_secret("".join(logged))


@pytest.mark.parametrize("source", ["variable", "profile", "server"])
def test_the_signature_is_for_the_buckets_region(private, s3, profile, monkeypatch, source):
    s3.region = "eu-west-3"
    profile(keys() + "region = eu-west-3" * (source == "profile"))
    if source == "variable":
        monkeypatch.setenv("AWS_REGION", "eu-west-3")
    assert read(private)
    assert s3.asked.count(KEY) == 3 + (source == "server")


def test_aws_is_asked_in_the_region_that_it_names(private, s3, log_in, monkeypatch):
    """On the local server, the first folder of the path stands for AWS's regional host."""
    log_in()
    s3.region, regions = "eu-west-3", []

    def regional_hosts(environ):
        _, region, path = environ["RAW_URI"].split("/", 2)
        regions.append(region)
        environ.update(RAW_URI=f"/{path}", PATH_INFO="/secret")
        moved = "301 Moved Permanently", [("x-amz-bucket-region", s3.region)], ""
        return moved if region != s3.region else None

    s3.intercept = regional_hosts
    monkeypatch.setattr(client, "_AWS_ENDPOINT", s3.endpoint + "/{region}")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert store_at(private).has("file")
    assert regions == ["us-east-1", *["eu-west-3"] * 3]


def test_a_signature_holds_through_a_proxy(private, s3, log_in, monkeypatch):
    """The local server is its own proxy, and sees that in the absolute URLs."""
    log_in()
    proxied = []

    def proxy(environ):
        proxied.append(environ["RAW_URI"].startswith(s3.endpoint))
        environ["RAW_URI"] = environ["RAW_URI"].removeprefix(s3.endpoint)

    s3.intercept = proxy
    monkeypatch.setattr(client, "_pool", client._pool.__wrapped__)
    monkeypatch.setenv("http_proxy", s3.endpoint)
    monkeypatch.setenv("no_proxy", "")
    assert read(private)
    assert proxied == [True] * 5


def test_a_redirect_is_not_followed(private, s3, log_in):
    log_in()
    targets = []

    def redirect(environ):
        targets.append(environ["PATH_INFO"])
        moved = "307 Temporary Redirect", [("Location", f"{s3.endpoint}/elsewhere")], ""
        return moved if "HTTP_AUTHORIZATION" in environ else None

    s3.intercept = redirect
    assert "was redirected" in refusal(private)
    assert targets == ["/secret"] * 2


def test_a_login_in_the_endpoint_is_not_shown(private, s3, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint.replace("//", f"//{KEY}:{SECRET}@"))
    assert s3.endpoint in refusal(private)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_find_the_credentials_themselves(private_a2d2, log_in, method):
    log_in()
    dataset = ta.open(private_a2d2).select(scene=DRIVE)[:1]
    image = dataset[0].image()
    assert not has_secret(pickle.dumps((dataset, store_at(private_a2d2))).decode("latin-1"))
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert (pool.map(operator.methodcaller("image"), dataset)[0] == image).all()


def test_downloads_and_exports_work_and_store_no_secret(
    private_a2d2, log_in, tmp_path, files_in, monkeypatch
):
    log_in()
    monkeypatch.setenv("A2D2_CACHE", str(tmp_path / "cache"))
    assert ta.download(tmp_path / "copy", source=private_a2d2, limit=1).frames == 1
    frame = ta.open(private_a2d2).select(scene=DRIVE)[:1]
    frame[0].bus()
    ta.convert(frame, tmp_path / "pack", to="hdf5", workers=1)
    assert not has_secret(b"".join(files_in(tmp_path).values()).decode("latin-1"))
