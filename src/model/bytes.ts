export function asBuffer(bytes: Uint8Array): Buffer {
  return Buffer.isBuffer(bytes) ? bytes : Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length)
}

export function uuidOf(hex: string): string {
  return `${hex.slice(0, 8)}-${hex.slice(8, 12)}-${hex.slice(12, 16)}-${hex.slice(16, 20)}-${hex.slice(20)}`
}

const DASH = 0x2d

/** Writes hex digits as bytes, and passes over a UUID's dashes. For so few, a call of Node's own decoder costs more. */
export function writeHex(target: Uint8Array, start: number, hex: string): void {
  for (let from = 0, to = start; from < hex.length; from += 2, to++) {
    if (hex.charCodeAt(from) === DASH) from++
    target[to] = 16 * digitAt(hex, from) + digitAt(hex, from + 1)
  }
}

function digitAt(hex: string, at: number): number {
  const code = hex.charCodeAt(at)
  return (code & 0x0f) + (code > 0x39 ? 9 : 0)
}
