/** A batch travels as one argument, and its answers as one reply, since the driver's cost is for each argument. */
import { type Batch, type Call, type Committed, type KeyId, LATER, packQueue, type Row } from '../kit/index.js'
import { bucketOf, indexName, MANY_LOOKUPS, OPEN_INDEX, rowIn, rowName } from './layout.js'
import type { Link } from './link.js'
import { APPLY, evaluate, KINDS } from './scripts.js'

/** A call or a condition. A condition has its least revision in `expected`, and its most in `revision`. */
interface Item {
  readonly kind: number
  readonly name: Buffer
  readonly expected: number | undefined
  readonly revision: number | undefined
  readonly write: Call['write']
}

const HEAD = 47
const NOTHING = new Uint8Array()

/** With `touch`, it also writes something that a WAIT can wait for. */
export async function applyBatch(link: Link, batch: Batch, touch = false): Promise<Committed | 'refused'> {
  const items: Item[] = [
    ...batch.conditions.map(({ id, least, most }) => ({
      kind: KINDS.condition,
      name: rowName(id),
      expected: least,
      revision: most,
      write: undefined,
    })),
    ...batch.calls.map(({ id, write, expected, isWitness }) => ({
      kind: !write ? KINDS.read : expected === undefined ? KINDS.insert : isWitness ? KINDS.witness : KINDS.swap,
      name: rowName(id),
      expected,
      revision: write?.revision,
      write,
    })),
  ]
  const index = indexName(batch.partition)
  // A cluster must know every row, or it could take one that is moving to another node for absent.
  const keys = link.isSharded ? [index, ...items.map(({ name }) => name)] : [index]
  const answers = await evaluate<Buffer | null>(link, APPLY, keys, [
    pack(items),
    ...(touch ? [index + OPEN_INDEX] : []),
  ])
  return answers ? unpackAnswers(batch.calls, answers) : 'refused'
}

/** The rows of any buckets, in the order asked for, and the time. */
export async function readRows(link: Link, ids: readonly KeyId[]): Promise<{ now: number; rows: (Row | undefined)[] }> {
  const rows = new Map<KeyId, Row | undefined>()
  const byPartition = new Map<number, KeyId[]>(ids.length === 0 ? [[0, []]] : [])
  for (const id of ids) {
    const partition = link.isSharded ? bucketOf(id) : 0
    byPartition.set(partition, [...(byPartition.get(partition) ?? []), id])
  }
  async function read(partition: number, wanted: readonly KeyId[]): Promise<number> {
    const calls = wanted.map((id) => ({ id }))
    const { now, answers } = (await applyBatch(link, { partition, conditions: [], calls })) as Committed
    answers.forEach((answer, index) => {
      if (answer !== LATER && !answer.written) rows.set(wanted[index] as KeyId, answer.row)
    })
    const later = wanted.filter((id) => !rows.has(id))
    return later.length > 0 ? read(partition, later) : now
  }
  const times = await Promise.all([...byPartition].map(([partition, wanted]) => read(partition, wanted)))
  return { now: Math.max(...times), rows: ids.map((id) => rows.get(id)) }
}

/**
 * Each item is `kind 1 | expected 6 | revision 6 | flags 1 | claimedAt 6 | writtenAt 6 | lifetime 6 | delay 6`, then the
 * lengths of its queue, tally, name and body in 1, 2, 2 and 4 bytes, and then those four. A time of 0 is now, and the body
 * ends with the look-ups.
 */
function pack(items: readonly Item[]): Buffer {
  const sizeOf = ({ name, write }: Item): number =>
    HEAD + (write?.due ? 16 : 0) + tallyLength(write) + name.length + bodyLength(write)
  const packed = Buffer.allocUnsafe(items.reduce((size, item) => size + sizeOf(item), 0))
  let at = 0
  for (const { kind, name, expected = 0, revision = 0, write } of items) {
    const queue = write?.due ? packQueue(write.due.queue) : NOTHING
    const body = write?.body ?? NOTHING
    const lookups = write?.lookups ?? NOTHING
    at = packed.writeUInt8(kind, at)
    at = packed.writeUIntBE(expected, at, 6)
    at = packed.writeUIntBE(revision, at, 6)
    at = packed.writeUInt8((write?.tally ? 2 : write?.open ? 1 : 0) + 4 * Math.min(lookups.length, MANY_LOOKUPS), at)
    at = packed.writeUIntBE(write?.claimedAt ?? 0, at, 6)
    at = packed.writeUIntBE(write?.writtenAt ?? 0, at, 6)
    at = packed.writeUIntBE(write?.lifetime ?? 0, at, 6)
    at = packed.writeUIntBE(write?.due?.inMs ?? 0, at, 6)
    at = packed.writeUInt8(queue.length, at)
    at = packed.writeUInt16BE(tallyLength(write), at)
    at = packed.writeUInt16BE(name.length, at)
    at = packed.writeUInt32BE(bodyLength(write), at)
    if (write?.due) packed.set(queue, at)
    at += queue.length
    if (write?.tally) at += packed.write(write.tally, at)
    at += name.copy(packed, at)
    packed.set(body, at)
    at += body.length
    for (const lookup of lookups) at = packed.writeUInt32BE(lookup, at)
    if (lookups.length >= MANY_LOOKUPS) at = packed.writeUInt32BE(lookups.length, at)
  }
  return packed
}

function bodyLength(write: Item['write']): number {
  const count = write?.lookups?.length ?? 0
  return write ? write.body.length + 4 * (count < MANY_LOOKUPS ? count : count + 1) : 0
}

function tallyLength(write: Item['write']): number {
  return write?.tally ? Buffer.byteLength(write.tally) : 0
}

/** `now 6`, then for each call `W` (written), `N` (no row), `L` (later), or `R | length 4 | the row that is there`. */
function unpackAnswers(calls: readonly Call[], packed: Buffer): Committed {
  const now = packed.readUIntBE(0, 6)
  let at = 6
  const answers = calls.map(({ id }): Committed['answers'][number] => {
    const kind = String.fromCharCode(packed.readUInt8(at++))
    if (kind === 'L') return LATER
    if (kind !== 'R') return kind === 'W' ? { written: true, now } : { written: false, now, row: undefined }
    const start = at + 4
    at = start + packed.readUInt32BE(at)
    return { written: false, now, row: rowIn(id, packed.subarray(start, at)) }
  })
  return { now, answers }
}
