import type pg from 'pg'
import { nameOf } from '../../core/storage/store.js'
import { type Batch, type Call, type Committed, LATER, packKey, packQueue, rowOf, type SqlRow } from '../kit/index.js'

/** A call that did not write. Its columns are null if there is no row, and its body alone if there was no room. */
interface Unwritten extends SqlRow {
  readonly call: string
}

const PARAMETERS = Array.from({ length: 16 }, (_, index) => `$${index + 1}`).join(', ')
const BYTEA_TYPE = 17

/** Any number of calls as one statement, so one round trip and one commit. With a `name`, the server keeps its plan. */
export async function commitBatch(
  via: pg.Pool | pg.PoolClient,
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
    plainArray(conditions.map(({ least }) => least)),
    plainArray(conditions.map(({ most }) => most)),
    byteaArray(column(({ id }) => packKey(id.key))),
    column(({ id }) => id.tenant),
    plainArray(column(({ write }) => write?.revision)),
    plainArray(column(({ expected }) => expected)),
    plainArray(column(({ write }) => write?.open)),
    plainArray(column(({ write }) => write?.claimedAt)),
    plainArray(column(({ write }) => write?.lifetime)),
    byteaArray(column(({ write }) => write?.body)),
    byteaArray(column(({ write }) => write?.due && packQueue(write.due.queue))),
    plainArray(column(({ write }) => write?.due?.inMs)),
    // A place past an array's end reads as null, so most batches need send none.
    calls.some(({ write }) => write?.tally) ? column(({ write }) => write?.tally) : '{}',
    calls.length > 1 && calls.at(-1)?.isWitness ? calls.length : null,
  ]
  const text = `select * from ${schema}.unavez_batch(${PARAMETERS})`
  const { rows } = await via.query<Unwritten>(name ? { name, text, values } : { text, values })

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

/** No other batch locks a witness, so it can stay last. */
function placeOf({ isWitness }: Call): number {
  return isWitness ? 1 : 0
}

function plainArray(values: readonly (number | boolean | undefined)[]): string {
  return `{${values.map((value) => value ?? 'null')}}`
}

/** An array in PostgreSQL's binary form. The driver would send each body as hex, at twice its size. */
function byteaArray(values: readonly (Uint8Array | undefined)[]): Buffer {
  const head = { dimensions: 1, hasNulls: 1, type: BYTEA_TYPE, length: values.length, firstIndex: 1 }
  const bytes = Buffer.allocUnsafe(values.reduce((size, value) => size + 4 + (value?.length ?? 0), 20))
  let at = 0
  for (const field of Object.values(head)) at = bytes.writeInt32BE(field, at)
  for (const value of values) {
    at = bytes.writeInt32BE(value?.length ?? -1, at)
    if (value) bytes.set(value, at)
    at += value?.length ?? 0
  }
  return bytes
}
