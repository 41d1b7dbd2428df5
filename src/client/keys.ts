/**
 * A UUID that the same parts always give, so that a key survives a restart of the caller.
 * It is version 5, of the parts as a JSON array of strings, in the nil namespace.
 *
 * @example
 * const idempotencyKey = keyFor('payout', order.id)
 */
export function keyFor(...parts: [string | number | bigint, ...(string | number | bigint)[]]): string {
  for (const part of parts.length > 0 ? parts : [undefined]) {
    // A missing id would give every order one key, and a rounded one would give it to several.
    const usable = typeof part === 'string' ? part !== '' : typeof part === 'bigint' || Number.isSafeInteger(part)
    if (!usable)
      throw new TypeError(`keyFor takes non-empty strings and exact integers, and was given ${String(part) || '""'}`)
  }
  return uuidOf(sha1(new TextEncoder().encode('\0'.repeat(16) + JSON.stringify(parts.map(String)))), 5)
}

/** `crypto.randomUUID` is missing on pages that are not served over HTTPS. */
export function randomKey(): string {
  return uuidOf(new DataView(crypto.getRandomValues(new Uint8Array(16)).buffer), 4)
}

function uuidOf(bytes: DataView, version: number): string {
  bytes.setUint8(6, (bytes.getUint8(6) & 0x0f) | (version << 4))
  bytes.setUint8(8, (bytes.getUint8(8) & 0x3f) | 0x80)
  const hex = Array.from({ length: 16 }, (_, at) => bytes.getUint8(at).toString(16).padStart(2, '0')).join('')
  return hex.replace(/^(.{8})(.{4})(.{4})(.{4})/, '$1-$2-$3-$4-')
}

/** A browser hashes only asynchronously, and a forgotten `await` would make every key "[object Promise]". */
function sha1(message: Uint8Array): DataView {
  const padded = new Uint8Array(Math.ceil((message.length + 9) / 64) * 64)
  const input = new DataView(padded.buffer)
  padded.set(message)
  padded[message.length] = 0x80
  input.setBigUint64(padded.length - 8, BigInt(message.length * 8))
  const rotate = (word: number, by: number): number => (word << by) | (word >>> (32 - by))
  const state = new DataView(new ArrayBuffer(20))
  for (const [at, word] of [0x67452301, 0xefcdab89, 0x98badcfe, 0x10325476, 0xc3d2e1f0].entries())
    state.setInt32(4 * at, word)

  for (let block = 0; block < padded.length; block += 64) {
    const words: number[] = []
    let [a = 0, b = 0, c = 0, d = 0, e = 0] = [0, 4, 8, 12, 16].map((at) => state.getInt32(at))
    for (let round = 0; round < 80; round++) {
      const earlier = [3, 8, 14, 16].reduce((mixed, back) => mixed ^ (words[round - back] ?? 0), 0)
      const word = round < 16 ? input.getInt32(block + 4 * round) : rotate(earlier, 1)
      const mixes = [
        ((b & c) | (~b & d)) + 0x5a827999,
        (b ^ c ^ d) + 0x6ed9eba1,
        ((b & c) | (b & d) | (c & d)) + 0x8f1bbcdc,
        (b ^ c ^ d) + 0xca62c1d6,
      ]
      words.push(word)
      ;[a, b, c, d, e] = [(rotate(a, 5) + (mixes[Math.floor(round / 20)] ?? 0) + e + word) | 0, a, rotate(b, 30), c, d]
    }
    for (const [at, word] of [a, b, c, d, e].entries()) state.setInt32(4 * at, state.getInt32(4 * at) + word)
  }
  return state
}
