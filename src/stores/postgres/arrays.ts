/** Arrays in PostgreSQL's binary form. As text, numbers are slow to spell, and a body is twice its size. */

const TYPES = { boolean: 16, bytea: 17, bigint: 20 }

function binaryArray<Value>(
  type: number,
  values: readonly (Value | undefined)[],
  sizeOf: (value: Value) => number,
  write: (bytes: Buffer, at: number, value: Value) => void,
): Buffer {
  // A place past an array's end reads as null, so the nulls at its end need not be sent.
  const sent = values.slice(0, values.findLastIndex((value) => value !== undefined) + 1)
  const head = { dimensions: 1, hasNulls: 1, type, length: sent.length, firstIndex: 1 }
  const bytes = Buffer.allocUnsafe(
    sent.reduce((size, value) => size + 4 + (value === undefined ? 0 : sizeOf(value)), 20),
  )
  let at = 0
  for (const field of Object.values(head)) at = bytes.writeInt32BE(field, at)
  for (const value of sent) {
    const size = value === undefined ? -1 : sizeOf(value)
    at = bytes.writeInt32BE(size, at)
    if (value === undefined) continue
    write(bytes, at, value)
    at += size
  }
  return bytes
}

export function byteaArray(values: readonly (Uint8Array | undefined)[]): Buffer {
  return binaryArray(
    TYPES.bytea,
    values,
    (value) => value.length,
    (bytes, at, value) => bytes.set(value, at),
  )
}

export function bigintArray(values: readonly (number | undefined)[]): Buffer {
  return binaryArray(
    TYPES.bigint,
    values,
    () => 8,
    (bytes, at, value) => {
      bytes.writeInt32BE(Math.floor(value / 2 ** 32), at)
      bytes.writeUInt32BE(value >>> 0, at + 4)
    },
  )
}

export function booleanArray(values: readonly (boolean | undefined)[]): Buffer {
  return binaryArray(
    TYPES.boolean,
    values,
    () => 1,
    (bytes, at, value) => bytes.writeUInt8(Number(value), at),
  )
}
