# pragma version ~=0.4.3
"""
@title A persona's token
@notice Each token holds two hashes and nothing else. Not audited.
"""

from ethereum.ercs import IERC721
from snekmate.auth import ownable
from snekmate.tokens import erc721

implements: IERC721
initializes: ownable
initializes: erc721[ownable := ownable]

# Not safe_mint, which would make a token without a root, and not burn, which would strand one.
exports: (
    erc721.owner,
    erc721.supportsInterface,
    erc721.name,
    erc721.symbol,
    erc721.tokenURI,
    erc721.balanceOf,
    erc721.ownerOf,
    erc721.approve,
    erc721.getApproved,
    erc721.setApprovalForAll,
    erc721.isApprovedForAll,
    erc721.transferFrom,
    erc721.safeTransferFrom,
    erc721.totalSupply,
    erc721.tokenByIndex,
    erc721.tokenOfOwnerByIndex,
    erc721.permit,
    erc721.nonces,
    erc721.DOMAIN_SEPARATOR,
    erc721.is_minter,
    erc721.set_minter,
    erc721.transfer_ownership,
)

event Minted:
    token_id: indexed(uint256)
    root: indexed(bytes32)
    card: bytes32

root_of: public(HashMap[uint256, bytes32])
card_of: public(HashMap[uint256, bytes32])
token_of: public(HashMap[bytes32, uint256])  # ids start at 1, so 0 means not minted


@deploy
def __init__():
    ownable.__init__()
    erc721.__init__("bankml persona", "PRSNA", "", "bankml persona", "1")


@external
def mint(to: address, root: bytes32, card: bytes32) -> uint256:
    assert erc721.is_minter[msg.sender], "the sender is not a minter"
    assert root != empty(bytes32), "the root is empty"
    assert self.token_of[root] == 0, "this root is already minted"
    token_id: uint256 = erc721._total_supply() + 1
    # Before the receiver is called, so that it cannot mint the same root again.
    self.token_of[root] = token_id
    self.root_of[token_id] = root
    self.card_of[token_id] = card
    log Minted(token_id=token_id, root=root, card=card)
    erc721._safe_mint(to, token_id, b"")
    return token_id
