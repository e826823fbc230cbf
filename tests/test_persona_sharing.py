"""Publishing on SQLite and a real PostgreSQL, and the token on a real devnet."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text, update

from bankml import BankmlError
from bankml.cli import main
from bankml.persona import Persona, deploy, load_token, mint, publish, publishing, restore
from bankml.persona.chain import connected, is_loopback
from bankml.persona.devnet import devnet
from bankml.persona.publishing import FILES, open_database
from bankml.store import Store
from support import postgres
from support.persona import SAMPLES, contents, keeper, require_anvil


@pytest.fixture(scope="module")
def server():
    with postgres.cluster() as url:
        yield url


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def store(request, tmp_path):
    sqlite = request.param == "sqlite"
    return (
        str(tmp_path / "store.sqlite") if sqlite else postgres.new_database(request.getfixturevalue("server"))
    )


@pytest.fixture
def persona(tmp_path):
    return keeper(tmp_path / "keeper")


@pytest.fixture(scope="module")
def rpc():
    require_anvil()
    with devnet() as url:
        yield url


def test_a_publish_with_history_comes_back_byte_for_byte(persona, store, tmp_path):
    (persona.folder / "art").mkdir()
    (persona.folder / "art" / "Größe 100%.bin").write_bytes(bytes(range(256)))
    persona.commit()
    name = "'; DROP TABLE bankml_persona_files; --"
    assert (
        main(["persona", "publish", str(persona.folder), "--with-history", "--name", name, "--store", store])
        == 0
    )
    roots = "--root", persona.root, "--history-root", persona.history_root
    assert main(["persona", "restore", name, str(tmp_path / "copy"), "--store", store, *roots]) == 0
    assert contents(tmp_path / "copy") == contents(persona.folder)
    assert Store(store).summaries() == []


def test_by_default_only_the_card_and_digests_go(persona, store, tmp_path):
    (persona.folder / "script.jsonl").write_text("three")
    persona.commit()
    publish(persona, store)
    assert not any(b"three" in row.content for row in open_database(store).read(FILES.select()))
    copy = restore("Keeper", tmp_path / "copy", store)
    assert (copy.root, copy.verify().withheld) == (persona.root, ("history.jsonl", "script.jsonl"))
    for attempt in (
        lambda: copy.history,
        lambda: copy.note("x"),
        lambda: publish(copy, store, with_history=True),
    ):
        with pytest.raises(BankmlError, match=r"history\.jsonl"):
            attempt()
    assert Persona.create(tmp_path / "fresh", copy).card == persona.card


def test_a_name_only_moves_forward(persona, store, tmp_path):
    older = shutil.copytree(persona.folder, tmp_path / "older")
    publish(persona, store)
    persona.note("later")
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(lambda _: publish(persona.folder, store), range(3))) == {persona.root}
    for other in older, keeper(tmp_path / "namesake", ["hi"]):
        with pytest.raises(BankmlError, match="another persona, or has generations"):
            publish(other, store)
    with pytest.raises(BankmlError, match=r"no persona 'keeper' .* it has 'Keeper'"):
        restore("keeper", tmp_path / "copy", store)


def test_a_publish_that_fails_leaves_the_last_one(persona, store, tmp_path, monkeypatch):
    root = publish(persona, store, with_history=True)
    persona.note("later")
    monkeypatch.setattr(publishing, "insert", lambda table: text("INSERT INTO nowhere VALUES (:name)"))
    with pytest.raises(BankmlError, match="cannot use the store"):
        publish(persona, store, with_history=True)
    assert restore("Keeper", tmp_path / "copy", store, root=root).verify()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (FILES.delete(), "exchange 0, 1, 2 was removed"),
        (update(FILES).values(content=b"{}\n"), "exchange 0 was altered"),
        *(
            (update(FILES).values(name=name), "inside the folder")
            for name in ("a/../../b", "..\\b", ".git/config", "")
        ),
    ],
)
def test_a_tampered_store_writes_no_file(persona, store, tmp_path, change, cause):
    publish(persona, store, with_history=True)
    with open_database(store).writing() as connection:
        connection.execute(change.where(FILES.c.name == "history.jsonl"))
    before = set(tmp_path.rglob("*"))
    with pytest.raises(BankmlError, match=cause):
        restore("Keeper", tmp_path / "new" / "copy", store)
    assert set(tmp_path.rglob("*")) == before


def test_the_version_1_store_opens(tmp_path):
    restore("Keeper", tmp_path / "copy", SAMPLES / "persona-store-v1.sqlite")
    assert contents(tmp_path / "copy") == contents(SAMPLES / "persona-v1")


@pytest.mark.slow
def test_the_commands_deploy_mint_and_load(persona, rpc, capsys):
    def printed(*words):
        assert main(["persona", *map(str, words), "--rpc", rpc]) == 0
        return json.loads(capsys.readouterr().out)

    contract = printed("deploy")["contract"]
    assert printed("mint", persona.folder, "--contract", contract.lower())["token_id"] == 1
    (persona.folder / "system.md").write_text("Someone else.")
    persona.commit()
    token = printed("load", 1, persona.folder, "--contract", contract)
    assert (token["minted_generation"], token["generation"], token["card_changed"]) == (3, 4, True)


@pytest.mark.slow
def test_it_is_an_erc_721_whose_owner_names_minters(persona, rpc):
    contract = deploy(rpc).contract
    with connected(rpc) as node:
        owner, second, third = node.web3.eth.accounts[:3]
        token = node.token_contract(contract).functions
        assert token.supportsInterface(bytes.fromhex("80ac58cd")).call()
        token.set_minter(second, True).transact({"from": owner})
        mint(persona, rpc, contract, second)
        token.safeTransferFrom(second, third, 1).transact({"from": second})
    assert load_token(1, rpc, contract, persona).owner == third
    with pytest.raises(BankmlError, match="ownable: caller is not the owner"), connected(rpc):
        token.set_minter(third, True).call({"from": second})
    persona.note("another root")
    with pytest.raises(BankmlError, match="the contract refuses"):
        mint(persona, rpc, contract, to=contract)  # which cannot receive tokens


@pytest.mark.slow
def test_elsewhere_it_hands_over_a_transaction_that_a_wallet_can_sign(persona):
    require_anvil()
    with devnet(chain_id=8453) as rpc, connected(rpc) as node:
        wallet = node.web3.eth.account.create()

        def signed(plan):
            assert not plan.sent
            assert node.web3.eth.get_transaction_count(wallet.address) == plan.transaction["nonce"]
            raw = wallet.sign_transaction(json.loads(json.dumps(plan.transaction))).raw_transaction
            return node.web3.eth.wait_for_transaction_receipt(node.web3.eth.send_raw_transaction(raw))

        node.web3.manager.request_blocking("anvil_setBalance", [wallet.address, hex(10**18)])
        with pytest.raises(BankmlError, match="give the sender"):
            deploy(rpc)
        contract = signed(deploy(rpc, wallet.address))["contractAddress"]
        assert signed(mint(persona, rpc, contract, wallet.address))["status"] == 1
        assert load_token(1, rpc, contract, persona).owner == wallet.address


@pytest.mark.slow
def test_chain_31337_is_no_devnet_unless_on_loopback(rpc, monkeypatch):
    hosts = {
        "127.0.0.1": True,
        "[::1]": True,
        "localhost": True,
        "localhost.example": False,
        "192.0.2.1": False,
    }
    assert {host: is_loopback(host) for host in hosts} == hosts
    monkeypatch.setattr("bankml.persona.chain.is_loopback", lambda host: False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with connected(rpc) as node:
        assert not deploy(rpc, node.web3.eth.accounts[0]).sent


@pytest.mark.slow
def test_mistakes_are_named_and_a_key_in_the_url_is_not_printed(persona, rpc):
    contract = deploy(rpc).contract
    with devnet() as gone:
        pass
    for url, address, cause in (
        (rpc, "0x" + "1" * 40, "no contract at"),
        (rpc, contract[:2] + contract[2:].swapcase(), "checksum"),
        (rpc, "keeper.eth", "must be an address"),
        ("127.0.0.1:8545", contract, "is a URL"),
        (f"{gone}/v3/s3cret", contract, "cannot use the node"),
        (f"{rpc}/v3/s3cret", contract, "cannot use the node"),
    ):
        with pytest.raises(BankmlError, match=cause) as caught:
            mint(persona, url, address)
        assert "s3cret" not in str(caught.value)
