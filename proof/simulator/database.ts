import { decodeRecord } from '../../src/engine/storage/codec.js'
import { isNoteTenant } from '../../src/engine/storage/notes.js'
import {
  nameOf,
  type RowWrite,
  type Store,
  type Transaction,
  type WriteResult,
} from '../../src/engine/storage/store.js'
import type { PlainOperation } from '../../src/index.js'
import type { KeyRecord } from '../../src/model/record.js'
import { openMemory } from '../../src/stores/memory/index.js'
import { type Machine, TIMING, type World } from './world.js'

/** Takes an effect, to apply if the transaction commits. */
export type Defer = (effect: () => void) => void

interface OpenRow {
  readonly machine: Machine
  readonly row: RowWrite
  readonly at: number
  /** Decoded when it is first needed. */
  record?: KeyRecord
}

const EPOCH = 1_800_000_000_000
const FAULTS = [
  'refused',
  'lost',
  'delayed',
  'failed after',
  'ack lost',
  'ack delayed',
  'clock steps',
  'outage',
] as const

/** The memory store, behind a network that loses, delays and reorders calls and their acknowledgements. */
export class Database {
  readonly direct: Store
  private readonly locked = new Set<string>()
  private readonly openRows: OpenRow[] = []
  private readonly hasFence: boolean
  private step = 0
  private downUntil = 0

  constructor(private readonly world: World) {
    this.direct = openMemory({ now: () => this.now() })
    this.hasFence = world.random.chance(0.75)
  }

  now(): number {
    return EPOCH + this.world.skipped + this.world.clock.now + this.step
  }

  /** The date that the store's clock shows when a run is so old. */
  dateAt(ms: number): Date {
    return new Date(EPOCH + ms)
  }

  connect(machine: Machine): Store<Defer> {
    const direct = this.hasFence ? this.direct : withoutFence(this.direct)
    return {
      insert: (row) =>
        this.call(
          machine,
          () => `insert ${describe(row)}`,
          () => this.written(machine, row, () => direct.insert(hastened(row))),
        ),
      swap: (row, expected) =>
        this.call(
          machine,
          () => `swap ${describe(row)}`,
          () => this.written(machine, row, () => direct.swap(hastened(row), expected)),
        ),
      get: (id) => this.call(machine, undefined, () => direct.get(id)),
      list: (query) => this.call(machine, undefined, () => direct.list(query)),
      purge: (limit) => {
        // No call is on its way for months.
        const { skipped } = this.world
        return this.call(machine, undefined, async () => (this.world.skipped === skipped ? direct.purge(limit) : 0))
      },
      begin: () => this.call(machine, undefined, async () => this.transaction(machine)),
      close: async () => {},
    }
  }

  /**
   * When the run that this machine now starts was claimed, which can be seconds ago. If several of its claims could
   * still start a run, this is the earliest.
   */
  claimTime(machine: Machine, { key, id }: Pick<PlainOperation, 'key' | 'id'>): number {
    const { now } = this.world.clock
    const attempts = new Set<string | undefined>()
    for (const open of this.openRows) {
      const { row, at } = open
      if (open.machine !== machine || row.key !== key) continue
      open.record ??= recordIn(row)
      const { state, attempt, operationId } = open.record
      const isClaim = state === 'running' && operationId === id && !attempts.has(attempt?.id)
      if (isClaim && now - at < TIMING.timeout + 2 * TIMING.storeTimeout) return at
      attempts.add(attempt?.id)
    }
    return now
  }

  private async written(machine: Machine, row: RowWrite, write: () => Promise<WriteResult>): Promise<WriteResult> {
    const result = await this.unlocked(row, write)
    if (result.written && row.open) this.openRows.push({ machine, row, at: this.world.clock.now })
    return result
  }

  /** As in PostgreSQL: a swap locks its row, until the commit or the server's timeout. */
  private transaction(machine: Machine): Transaction<Defer> {
    const effects: (() => void)[] = []
    let pending: { row: RowWrite; expected: number } | undefined
    let ended = false
    const end = (): void => {
      if (pending && !ended) this.locked.delete(nameOf(pending.row))
      ended = true
    }
    const swap = async (row: RowWrite, expected: number): Promise<WriteResult> => {
      const found = await this.direct.get(row)
      if (ended) throw new Error('the transaction has ended')
      if (found.row?.revision !== expected) return { written: false, ...found }
      pending = { row, expected }
      this.locked.add(nameOf(row))
      this.world.clock.after(TIMING.storeTimeout, end)
      return { written: true, now: found.now }
    }
    const commit = async (): Promise<void> => {
      if (ended || !pending) throw new Error('the transaction has ended')
      end()
      for (const effect of effects) effect()
      await this.direct.swap(pending.row, pending.expected)
    }
    return {
      client: (effect) => void effects.push(effect),
      swap: (row, expected) =>
        this.call(
          machine,
          () => `swap in a transaction ${describe(row)}`,
          () => this.unlocked(row, () => swap(row, expected)),
        ),
      commit: () => this.call(machine, () => 'commit', commit),
      // It only closes the connection, so a commit that is on its way may still overtake it.
      rollback: async () => void this.world.clock.after(this.world.random.between(1, 500), end),
    }
  }

  private async unlocked<T>(row: RowWrite, write: () => Promise<T>): Promise<T> {
    if (this.locked.has(nameOf(row))) throw new Error('the row is locked')
    return write()
  }

  private call<T>(machine: Machine, what: (() => string) | undefined, perform: () => Promise<T>): Promise<T> {
    const { world } = this
    const { clock, random } = world
    const fault = clock.now < this.downUntil ? 'refused' : world.strikes('store') ? random.pick(FAULTS) : undefined
    const long = (): number => random.between(100, random.pick([700, 3000, 15_000]))
    if (fault) world.count('store faults')
    if (fault === 'clock steps') this.step = random.between(-200, 200)
    if (fault === 'outage' && random.chance(0.2)) this.downUntil = clock.now + random.between(500, 6000)
    return new Promise((resolve, reject) => {
      const answer = (settle: () => void): void =>
        void (fault === 'ack lost' || machine.wake(fault === 'ack delayed' ? long() : random.between(1, 8), settle))
      if (fault === 'refused' || fault === 'lost') {
        if (what) world.note(machine.name, () => `${what()}: ${fault.toUpperCase()}`)
        if (fault === 'refused') answer(() => reject(new Error('refused')))
        return
      }
      clock.after(fault === 'delayed' ? long() : random.between(1, 8), () =>
        perform().then(
          (result) => {
            if (what)
              world.note(
                machine.name,
                () =>
                  `${what()}: ${(result as WriteResult)?.written === false ? 'loses' : 'done'} ${fault?.toUpperCase() ?? ''}`,
              )
            answer(() => (fault === 'failed after' ? reject(new Error('reset')) : resolve(result)))
          },
          (error) => answer(() => reject(error)),
        ),
      )
    })
  }
}

/** As a store of the user's own may be. */
function withoutFence(store: Store): Store {
  return {
    ...store,
    insert: async (row) => ({ ...(await store.insert(row)), fence: undefined }),
    swap: async (row, expected) => ({ ...(await store.swap(row, expected)), fence: undefined }),
    get: async (id) => ({ ...(await store.get(id)), fence: undefined }),
  }
}

/** A store may let a row whose time is rough fall due sooner. */
function hastened(write: RowWrite): RowWrite {
  const { due } = write
  return due?.isRough ? { ...write, due: { ...due, inMs: Math.max(0, due.inMs - 500) } } : write
}

function recordIn(write: RowWrite): KeyRecord {
  return decodeRecord({ ...write, claimedAt: 0, writtenAt: 0, expiresAt: 0 })
}

function describe(write: RowWrite): string {
  if (isNoteTenant(write.tenant)) return `note ${write.tenant.slice(1)} ${Buffer.from(write.body.subarray(1))}`
  const record = recordIn(write)
  const ids = `op ${record.operationId.slice(0, 4)} attempt ${record.attempt?.id.slice(0, 4) ?? '-'}`
  const steps = record.effects
    .map(({ name, state, starts }) => `${name} ${state} ${starts.map((id) => id.slice(0, 4))}`)
    .join(', ')
  return `${write.tenant}/${write.key} ${record.state} ${ids} {${steps}} [${record.history.slice(-4).map(({ type }) => type)}]`
}
