"""Talking to an Ethereum node, without a key."""

import ipaddress
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import requests
import snekmate
import vyper
from urllib3.util import parse_url
from vyper.compiler.input_bundle import FilesystemInputBundle

from bankml.errors import BankmlError

# Importing web3 raises the recursion limit so far that deeply nested JSON would crash the interpreter.
_recursion_limit = sys.getrecursionlimit()
try:
    from web3 import HTTPProvider, Web3
    from web3.exceptions import BadFunctionCallOutput, ContractLogicError, Web3Exception
    from web3.logs import DISCARD
    from web3.middleware import ExtraDataToPOAMiddleware
finally:
    sys.setrecursionlimit(_recursion_limit)

DEVNET_CHAIN_ID = 31337
_TIMEOUT_SECONDS = 30
_GAS_MARGIN = 1.2  # the state may change before it is signed


@dataclass(frozen=True)
class Node:
    web3: Any
    chain_id: int
    loopback: bool

    @property
    def is_devnet(self) -> bool:
        return self.loopback and self.chain_id == DEVNET_CHAIN_ID

    def sender(self, given: str | None) -> str:
        if given is None and not (self.is_devnet and self.web3.eth.accounts):
            raise BankmlError("give the sender's address: only a devnet has accounts of its own")
        return str(self.web3.eth.accounts[0]) if given is None else address_of(given, "the sender")

    def token_contract(self, address: str) -> Any:
        if not self.web3.eth.get_code(address := address_of(address, "the contract")):
            raise BankmlError(f"there is no contract at {address} on chain {self.chain_id}")
        return self.web3.eth.contract(address, abi=compiled()["abi"])

    def planned(self, call: Any, sender: str) -> dict[str, Any]:
        """An unsigned transaction. Estimating its gas runs it, so one that would revert raises."""
        nonce = self.web3.eth.get_transaction_count(sender, "pending")
        gas = round(_GAS_MARGIN * call.estimate_gas({"from": sender}))
        # A chain from before EIP-1559 has one price, and web3 would ask it for a base fee.
        fees = (
            {}
            if "baseFeePerGas" in self.web3.eth.get_block("latest")
            else {"gasPrice": self.web3.eth.gas_price}
        )
        planned = call.build_transaction({"from": sender, "nonce": nonce, "gas": gas, **fees})
        return {key: value for key, value in planned.items() if value != b""}  # a deployment has no "to"

    def send(self, transaction: dict[str, Any]) -> Any:
        """The receipt. The devnet signs with one of its own accounts."""
        assert self.is_devnet
        sent = self.web3.eth.send_transaction(transaction)
        receipt = self.web3.eth.wait_for_transaction_receipt(sent, _TIMEOUT_SECONDS)
        if not receipt["status"]:
            raise BankmlError(f"transaction {sent.to_0x_hex()} passed its simulation, and then reverted")
        return receipt


@contextmanager
def connected(rpc: str) -> Iterator[Node]:
    """Errors name only the host, as the rest of a provider's URL is often its API key."""
    try:
        url = parse_url(rpc.strip())  # as requests will read it
    except (ValueError, AttributeError):
        url = parse_url("")
    if url.scheme not in ("http", "https") or not url.host:
        raise BankmlError("a node's address is a URL, such as http://127.0.0.1:8545")
    with requests.Session() as session:
        session.trust_env = not is_loopback(url.host)  # through a proxy, loopback would be another machine
        options = {"timeout": _TIMEOUT_SECONDS, "allow_redirects": False}
        provider = HTTPProvider(url.url, options, session, exception_retry_configuration=None)
        provider.global_ccip_read_enabled = False  # or a contract could have us fetch any URL
        web3 = Web3(provider, middleware=[ExtraDataToPOAMiddleware])
        try:
            yield Node(web3, web3.eth.chain_id, is_loopback(url.host))
        except ContractLogicError as error:
            reason = str(error.message).removeprefix("execution reverted").strip(": ")
            raise BankmlError(
                f"the contract refuses: {reason or 'it gives no reason; is it a persona token?'}"
            ) from None
        except BadFunctionCallOutput:
            raise BankmlError("that contract does not answer as a persona token does") from None
        except requests.RequestException as error:
            status = "" if error.response is None else f" {error.response.status_code}"
            raise BankmlError(
                f"cannot use the node at {url.netloc}: {type(error).__name__}{status}"
            ) from None
        except (Web3Exception, ValueError) as error:
            raise BankmlError(f"the node at {url.netloc} gives an error: {str(error)[:300]}") from None


def minted_id(contract: Any, receipt: Any) -> int:
    return int(contract.events.Minted().process_receipt(receipt, DISCARD)[0]["args"]["token_id"])


def is_loopback(host: str) -> bool:
    """No other name is looked up: its answer could change before the request."""
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def address_of(text: Any, what: str) -> str:
    if not (match := re.fullmatch(r"0[xX]([0-9a-fA-F]{40})", str(text).strip())):
        raise BankmlError(f"{what} must be an address of 0x and 40 hexadecimal digits, not {text!r}")
    address = Web3.to_checksum_address(f"0x{match[1].lower()}")
    if match[1] not in (address[2:], match[1].lower(), match[1].upper()):
        raise BankmlError(f"{what} has a wrong checksum, so it is probably mistyped: {text}")
    return str(address)


@cache
def compiled() -> dict[str, Any]:
    """On first use: the bytecode holds snekmate's code, which is not ours to ship."""
    libraries = FilesystemInputBundle([Path(next(iter(snekmate.__path__))).parent])
    source = (files(__package__) / "token.vy").read_text()
    return dict(vyper.compile_code(source, input_bundle=libraries, output_formats=["abi", "bytecode"]))
