import { nameOf } from '../../engine/storage/store.js'
import { type Batch, type Call, type Committed, LATER, packKey, packQueue, rowOf, type SqlRow } from '../kit/index.js'
import { type Connections, codeOf, OWN_TYPES } from './connections.js'
import { NO_LONGER_MET } from './tables.js'

/** A call that did not write. Its columns are null if there is no row, and its body alone if there was no room. */
interface Unwritten extends SqlRow {
  readonly call: string
}

const PARAMETERS = Array.from({ length: 20 }, (_, index) => `$${index + 1}`).join(', ')

/** Any number of calls as one statement, so one round trip and one commit. With a `name`, the server keeps its plan. */
export async function commitBatch(
  via: Pick<Connections, 'query'>,
  schema: string,
  { conditions, calls }: Batch,
  name?: string,
): Promise<Committed | 'refused'> {
  // Two batches that lock their rows in the same order cannot deadlock.
  const sorted = calls
    .map((call, index) => ({ call, index, name: nameOf(call.id) }))
    .sort((a, b) => placeOf(a.call) - placeOf(b.call) || Number(a.name > b.name) - Number(a.name < b.name))
  const column = <Value>(pick: (call: Call) => Value): Value[] => sorted.map(({ call }) => pick(call))
  const values = [
    byteaArray(conditions.map(({ id }) => packKey(id.key))),
    conditions.map(({ id }) => id.tenant),
    bigintArray(conditions.map(({ least }) => least)),
    bigintArray(conditions.map(({ most }) => most)),
    byteaArray(column(({ id }) => packKey(id.key))),
    column(({ id }) => id.tenant),
    bigintArray(column(({ write }) => write?.revision)),
    bigintArray(column(({ expected }) => expected)),
    booleanArray(column(({ write }) => write?.open)),
    bigintArray(column(({ write }) => write?.claimedAt)),
    bigintArray(column(({ write }) => write?.lifetime)),
    byteaArray(column(({ write }) => write?.body)),
    byteaArray(column(({ write }) => write?.due && packQueue(write.due.queue))),
    bigintArray(column(({ write }) => write?.due?.inMs)),
    // Most batches have no tally, and need send none.
    calls.some(({ write }) => write?.tally) ? column(({ write }) => write?.tally) : '{}',
    bigintArray(column(({ write }) => write?.writtenAt)),
    bigintArray(column(({ write }) => write?.lookups?.[0])),
    calls.some(otherLookups) ? column(otherLookups) : '{}',
    calls.length > 1 && calls.at(-1)?.isWitness ? calls.length : null,
    booleanArray(column(({ write }) => write?.due?.isRough)),
  ]
  const text = `select * from ${schema}.unavez_batch(${PARAMETERS})`
  const { rows } = await via
    .query<Unwritten>({ ...(name && { name }), text, values, types: OWN_TYPES })
    .catch((error) => (codeOf(error) === NO_LONGER_MET ? { rows: [] } : Promise.reject(error)))

  const [time, ...unwritten] = rows
  if (!time) return 'refused'
  const now = Number(time.written_at)
  const answers: Committed['answers'][number][] = calls.map(() => ({ written: true, now }))
  for (const found of unwritten) {
    const { call, index } = sorted[Number(found.call) - 1] as (typeof sorted)[number]
    if (found.revision === null) answers[index] = { written: false, now, row: undefined }
    else if (found.body === null) answers[index] = LATER
    else answers[index] = { written: false, now, row: rowOf(found, call.id.key, call.id.tenant) }
  }
  return { now, answers }
}

/** As the text of an array, since the arrays within an array must all have one length. */
function otherLookups({ write }: Call): string | undefined {
  return write?.lookups && write.lookups.length > 1 ? `{${write.lookups.slice(1)}}` : undefined
}

/** No other batch locks a witness, so it can stay last. */
function placeOf({ isWitness }: Call): number {
  return isWitness ? 1 : 0
}

/** Arrays travel in PostgreSQL's binary form. As text, numbers are slow to spell, and a body is twice its size. */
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

function byteaArray(values: readonly (Uint8Array | undefined)[]): Buffer {
  return binaryArray(
    TYPES.bytea,
    values,
    (value) => value.length,
    (bytes, at, value) => bytes.set(value, at),
  )
}

function bigintArray(values: readonly (number | undefined)[]): Buffer {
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

function booleanArray(values: readonly (boolean | undefined)[]): Buffer {
  return binaryArray(
    TYPES.boolean,
    values,
    () => 1,
    (bytes, at, value) => bytes.writeUInt8(Number(value), at),
  )
}
