/**
 * A batch on a server that runs no code of ours. One round reads the conditions and the rows, and the next sends the
 * writes that can still win. No lock is held between the two, so each write must check its row again.
 */
import { setTimeout as sleep } from 'node:timers/promises'
import { type KeyId, nameOf, type Row, type RowWrite } from '../../engine/storage/store.js'
import {
  type Batch,
  type Call,
  type Committed,
  type Condition,
  LATER,
  MOST_BYTES,
  SERVER_TIMEOUT_MS,
} from './driver.js'
import { packQueue } from './packed-key.js'

/** A row whose body may have been left on the server. */
export interface Glimpse extends Omit<Row, 'body'> {
  readonly body: Uint8Array | undefined
  readonly bytes: number
}

/** A write, with its times worked out on the store's clock. */
export interface Change<Found = Glimpse> extends Row, Pick<RowWrite, 'tally' | 'lookups'> {
  /** The row that it replaces, which must still have that revision. Without it, the key must still have no row. */
  readonly over: Found | undefined
  /** This swap raises a witness by one. It must never put back a row that is gone, which would hide a loss. */
  readonly isWitness: boolean
  readonly dueQueue: Buffer | undefined
  readonly dueAt: number | undefined
}

export interface Rounds<Found extends Glimpse = Glimpse> {
  /** The store's time, and the durable rows of these keys. A body of over `mostBytes` is left out. */
  read(ids: readonly KeyId[], mostBytes: number): Promise<{ readonly now: number; readonly rows: readonly Found[] }>
  /** A cheaper `read`, whose rows may be out of date. It serves only for a batch of writes that all look right. */
  readonly glance?: Rounds<Found>['read'] | undefined
  /**
   * Makes changes to different keys durable, the last one no earlier than the others, and says which of them won.
   * A server that takes all or none gives `'raced'` for none, and the batch starts again.
   */
  write(changes: readonly Change<Found>[]): Promise<readonly boolean[] | 'raced'>
  /** Whether an error may pass in a moment, as in an election. The batch then starts again. */
  isPassing?(error: unknown): boolean
}

/** A write that took longer than this from the reading of its conditions counts only if they still hold. */
export const CONDITIONS_LAST_MS = 500
const PAUSE_MS = 50
const ANY_SIZE = 2 ** 31 - 1

/** A driver's `commit`, made of its rounds. */
export async function commitInRounds<Found extends Glimpse>(
  rounds: Rounds<Found>,
  batch: Batch,
): Promise<Committed | 'refused'> {
  const deadline = performance.now() + SERVER_TIMEOUT_MS
  /** The calls whose write may have landed in a try that failed. */
  const inDoubt = new Set<Call>()
  for (;;) {
    const result = await tryOnce(rounds, batch, inDoubt).catch(async (error) => {
      if (!rounds.isPassing?.(error) || performance.now() > deadline) throw error
      return sleep(PAUSE_MS)
    })
    // A refusal would say that nothing was written.
    if (result === 'refused' && inDoubt.size > 0) throw new Error("The store's state changed during a write")
    if (result) return result
    if (performance.now() > deadline) throw new Error('The store did not take a write in time')
  }
}

async function tryOnce<Found extends Glimpse>(
  rounds: Rounds<Found>,
  { conditions, calls }: Batch,
  inDoubt: Set<Call>,
): Promise<Committed | 'refused' | undefined> {
  const found = new Map<string, Found>()
  async function read(ids: readonly KeyId[], mostBytes: number, via = rounds.read): Promise<number> {
    const { now, rows } = await via.call(rounds, ids, mostBytes)
    for (const id of found.size > 0 ? ids : []) found.delete(nameOf(id))
    for (const row of rows) found.set(nameOf(row), row)
    return now
  }
  const rowAt = (id: KeyId): Found | undefined => found.get(nameOf(id))
  const share = calls.length > 1 ? Math.floor(MOST_BYTES / calls.length) : ANY_SIZE
  const [required, checkedAt] = [conditions.map(({ id }) => id), performance.now()]
  const everyId = [...required, ...calls.map(({ id }) => id)]
  const glance = inDoubt.size === 0 && calls.every(({ write }) => write) ? rounds.glance : undefined
  let now = await read(everyId, share, glance)
  function holds({ id, least, most }: Condition): boolean {
    const row = rowAt(id)
    return row !== undefined && row.revision >= least && row.revision <= most
  }
  const looksRight = ({ id, expected }: Call): boolean => expected === undefined || rowAt(id)?.revision === expected
  if (glance && !(conditions.every(holds) && calls.every(looksRight))) now = await read(everyId, share)
  if (!conditions.every(holds)) return 'refused'

  const writtenAt = new Map<Call, number>()
  function noteLandedWrites(): void {
    for (const call of inDoubt) {
      const row = rowAt(call.id)
      if (row && row.revision === call.write?.revision) writtenAt.set(call, row.writtenAt)
    }
  }
  noteLandedWrites()
  const contenders = new Map<string, Call>()
  for (const call of calls) {
    const name = nameOf(call.id)
    const isNeedless = call.isWitness && calls.length > 1 && contenders.size + writtenAt.size === 0
    const canWin = call.write && found.get(name)?.revision === call.expected && !contenders.has(name)
    if (canWin && !isNeedless && !writtenAt.has(call)) contenders.set(name, call)
  }
  if (contenders.size > 0) {
    const sent = [...contenders.values()]
    const changes = sent.map((call) => changeOf(call, rowAt(call.id), now))
    const won = await rounds.write(changes).catch((error) => {
      for (const call of sent) inDoubt.add(call)
      throw error
    })
    if (won === 'raced') return undefined
    for (const [index, call] of sent.entries()) if (won[index]) writtenAt.set(call, now)
    if (required.length > 0 && performance.now() - checkedAt > CONDITIONS_LAST_MS) {
      for (const call of writtenAt.keys()) inDoubt.add(call)
      await read(required, share)
      if (!conditions.every(holds)) return 'refused'
    }
  }

  // A call that did not write is owed the row that is there now, with its body, as far as there is room.
  const owed = new Map<string, KeyId>()
  let room = MOST_BYTES
  for (const { id } of calls.filter((call) => !writtenAt.has(call))) {
    const [name, row] = [nameOf(id), rowAt(id)]
    if (owed.has(name) || !(contenders.has(name) || (row && !row.body && room > 0))) continue
    owed.set(name, id)
    room -= row?.bytes ?? 0
  }
  if (owed.size > 0) await read([...owed.values()], ANY_SIZE)
  noteLandedWrites()

  const answers = calls.map((call): Committed['answers'][number] => {
    const at = writtenAt.get(call)
    if (at !== undefined) return { written: true, now: at }
    const row = rowAt(call.id)
    return row && !row.body ? LATER : { written: false, now, row: row && wholeRow(row) }
  })
  return { now, answers }
}

function changeOf<Found>({ write, isWitness = false }: Call, over: Found | undefined, now: number): Change<Found> {
  const { tenant, key, revision, open, body, tally, lookups, due, lifetime } = write as RowWrite
  const { claimedAt = now, writtenAt = now } = write as RowWrite
  const [expiresAt, dueQueue, dueAt] = [claimedAt + lifetime, due && packQueue(due.queue), due && now + due.inMs]
  return {
    tenant,
    key,
    revision,
    open,
    body,
    tally,
    lookups,
    claimedAt,
    writtenAt,
    expiresAt,
    dueQueue,
    dueAt,
    over,
    isWitness,
  }
}

/** The row of a glimpse that has its body. */
export function wholeRow({ tenant, key, revision, open, body, claimedAt, writtenAt, expiresAt }: Glimpse): Row {
  return { tenant, key, revision, open, body: body as Uint8Array, claimedAt, writtenAt, expiresAt }
}
