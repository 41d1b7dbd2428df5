/** The table's rows, and the two rounds of a batch. Names and bodies travel as bytes, so no collation compares them. */
import { hash } from 'node:crypto'
import { asBuffer } from '../../model/bytes.js'
import { type Change, type Glimpse, type KeyId, packId, type Rounds, unpackId } from '../kit/index.js'

/** Sends a statement, and gives its rows. */
export type Query = <Result>(sql: string) => Promise<Result[]>

export interface KeyRow {
  readonly id: Buffer
  readonly revision: number
  readonly claimed_at: number
  readonly written_at: number
  readonly expires_at: number
  readonly standing: number | null
  readonly body: Buffer | null
  readonly bytes?: number
  readonly due_at?: number
  readonly lookups?: string | null
}

export type Found = Glimpse & Pick<KeyRow, 'lookups'>

export const NOW = "timestampdiff(microsecond, '1970-01-01', utc_timestamp(3)) div 1000"
export const COLUMNS = 'id, revision, claimed_at, written_at, expires_at, standing'
/** MariaDB's Oracle mode, which the user's session may have, reserves the word `body`. */
const CHANGED = 'claimed_at written_at expires_at standing tally due_queue due_at lookup lookups `body`'.split(' ')
/** A sum out of range, which is how a write loses, and a deadlock. */
const RACES = new Set([1690, 1213])
/** An upsert inserts a row that has gone since it was read. A witness then gets this revision, which shows the loss. */
const LOST_WITNESS = 0
/** The size of the column `lookups`. */
const LONGEST_LOOKUPS = 400

export const hex = (bytes: Buffer | undefined): string => (bytes ? `x'${bytes.toString('hex')}'` : 'null')
export const idOf = (id: KeyId): string => hex(packId(id))

export function glimpseOf(row: KeyRow): Found {
  const {
    revision,
    claimed_at: claimedAt,
    written_at: writtenAt,
    expires_at: expiresAt,
    bytes = 0,
    lookups = null,
  } = row
  const [{ key, tenant }, open, body] = [unpackId(row.id), row.standing !== null, row.body ?? undefined]
  return { tenant, key, revision, open, body, bytes, claimedAt, writtenAt, expiresAt, lookups }
}

export function roundsOn(query: Query, isMariadb: boolean): Rounds<Found> {
  const statementsFor = writer(isMariadb)
  return {
    async read(ids, mostBytes) {
      // The join brings the time even when no row is found.
      const found = await query<KeyRow & { now: number; read_only: number }>(
        `select ${NOW} as now, concat(@@read_only) not in ('0', 'OFF') or @@innodb_read_only as read_only, ${COLUMNS},
           lookups, length(body) as bytes, if(length(body) > ${mostBytes}, null, body) as body
         from (select 1) clock left join unavez_keys force index (primary) on id in (${ids.map(idOf)})`,
      )
      // A replica may be behind, which would pass for a loss.
      if (found[0]?.read_only) throw new Error('MySQL is read-only: connect to the primary')
      return { now: Number(found[0]?.now), rows: found.filter(({ id }) => id).map(glimpseOf) }
    },
    write(changes) {
      const all = statementsFor(changes)
      return query(all.length === 1 ? `${all}` : `begin; ${all.join('; ')}; commit`).then(
        () => changes.map(() => true),
        (error) => (RACES.has(error.errno) ? 'raced' : Promise.reject(error)),
      )
    },
  }
}

/**
 * MySQL cannot say which rows a statement changed. So one statement makes every write, and a write that has lost
 * fails it whole, by a sum that is out of range in any SQL mode.
 */
export function writer(isMariadb: boolean): (changes: readonly Change<Found>[]) => string[] {
  const given = (column: string): string => (isMariadb ? `value(${column})` : `given.${column}`)
  const raised = `if(${given('revision')} = ${LOST_WITNESS}, ${given('replaces')} + 1, ${given('revision')})`
  const upsert = `${isMariadb ? '' : 'as given'} on duplicate key update
    revision = if(unavez_keys.revision = ${given('replaces')}, ${raised}, unavez_keys.revision + 1 + ~0),
    ${CHANGED.map((column) => `${column} = ${given(column)}`)}`
  return (changes) => {
    // Batches that lock their rows in the same order do not deadlock.
    const values = changes.map(valuesOf).sort()
    const statements = [`insert into unavez_keys (id, revision, replaces, ${CHANGED}) values ${values} ${upsert}`]
    const refiled = changes.filter((change) => lookupsOf(change) !== (change.over?.lookups ?? null))
    const stale = refiled.filter((change) => !keptBy(change)).map(idOf)
    const fresh = refiled.flatMap((change) => {
      const kept = keptBy(change) ?? []
      return (change.lookups ?? []).slice(1).flatMap((one) => (kept.includes(one) ? [] : `(${one}, ${idOf(change)})`))
    })
    // Without a limit, `sql_safe_updates` in the user's session could refuse it.
    if (stale.length > 0) statements.push(`delete from unavez_lookups where id in (${stale}) limit 2147483647`)
    if (fresh.length > 0) statements.push(`insert ignore into unavez_lookups (lookup, id) values ${fresh}`)
    return statements
  }
}

/** Only a row with several look-ups has entries in `unavez_lookups`, and this text tells when they change. A long list is hashed. */
function lookupsOf({ lookups = [] }: Change): string | null {
  if (lookups.length <= 1) return null
  const list = lookups.join()
  return list.length <= LONGEST_LOOKUPS ? list : hash('sha1', list)
}

/** The row's entries in `unavez_lookups`, if this change is known to keep them all, as a step's writes do. */
function keptBy({ over, lookups = [] }: Change<Found>): number[] | undefined {
  if (!over?.lookups) return []
  const entries = over.lookups.split(',').slice(1).map(Number)
  // A hash has no commas, and names no entry.
  return entries.length > 0 && entries.every((entry) => lookups.includes(entry, 1)) ? entries : undefined
}

function valuesOf(change: Change): string {
  const { over, claimedAt, writtenAt, expiresAt, open, tally, dueQueue, dueAt = null, body } = change
  const revision = change.isWitness ? LOST_WITNESS : change.revision
  const [standing, lookups] = [open ? Number(tally !== undefined) : null, lookupsOf(change)]
  return `(${idOf(change)}, ${revision}, ${over?.revision ?? null}, ${claimedAt}, ${writtenAt}, ${expiresAt}, ${standing},
    ${tally === undefined ? null : hex(Buffer.from(tally))}, ${hex(dueQueue)}, ${dueAt}, ${change.lookups?.[0] ?? null},
    ${lookups && `'${lookups}'`}, from_base64('${asBuffer(body).toString('base64')}'))`
}
