import { setTimeout as sleep } from 'node:timers/promises'
import { type Logger, messageOf } from '../../engine/events.js'
import { SLOWEST_CLOCK_RATE, systemRuntime, within } from '../../engine/runtime.js'
import { isRefusedByPause, type Store, StoreStoppedError } from '../../engine/storage/store.js'
import { REFUSALS, type Refusal } from '../../http/answer/refusals.js'
import type { Guard } from '../../http/guard.js'
import { GATEWAY_REFUSALS } from '../refusals.js'
import type { Settings } from '../settings.js'
import { NamingRules, TURN_MS } from './namings.js'
import { updateNote } from './note.js'
import { registerNaming } from './register.js'

/** A stretch of time in which one naming is in use. It is known by its start, on the store's clock. */
export interface Turn {
  readonly startsAt: number
}

type Standing = Turn | { readonly refusal: Refusal }

/** Two gateways that each know the other's setting could take the turn back and forth, and neither would serve. */
const LEAST_TURN_MS = 10_000
/** A reading can wait behind another call that is failing, and then fail itself. A request does not wait for both. */
const PATIENCE_MS = 4000
const TRUSTED_MS = SLOWEST_CLOCK_RATE * TURN_MS

/**
 * Gateways that name tenants differently could each claim the same key, so only one naming is in use at a time.
 * A gateway trusts what it read in the note for `TRUSTED_MS`, and one that takes over waits for `TURN_MS`.
 */
export class Turns {
  private standing: Standing = { refusal: REFUSALS.unavailable }
  /** When the last good reading of the note began. */
  private readAt = Number.NEGATIVE_INFINITY
  private reading: Promise<boolean> | undefined
  private hadTurn = false
  private isRegistered = false
  private readonly rules: NamingRules

  constructor(
    private readonly settings: Settings,
    private readonly store: Store,
    private readonly guard: Guard,
    private readonly logger: Logger,
  ) {
    this.rules = new NamingRules(settings)
  }

  /** Throws if live keys could run again under the settings. On a stopped store, that check waits until it serves. */
  async start(): Promise<void> {
    try {
      await this.register()
    } catch (error) {
      if (!(error instanceof StoreStoppedError)) throw error
    }
  }

  /** Call it before a key is looked up. */
  async take(): Promise<Standing> {
    const oldestTrusted = performance.now() - TRUSTED_MS
    while (this.readAt <= oldestTrusted) {
      this.reading ??= this.read().finally(() => (this.reading = undefined))
      const isRead = await within(systemRuntime, PATIENCE_MS, 'The store', this.reading).catch(() => false)
      if (!isRead) return { refusal: REFUSALS.unavailable }
    }
    return this.standing
  }

  /** Call it once the key is claimed. With a refusal, the work must not start. */
  async confirm(turn: Turn): Promise<Refusal | undefined> {
    const standing = await this.take()
    if ('refusal' in standing) return standing.refusal
    return standing.startsAt === turn.startsAt ? undefined : GATEWAY_REFUSALS.superseded
  }

  private async register(): Promise<void> {
    await registerNaming(this.settings, this.store, this.guard, this.logger)
    this.isRegistered = true
  }

  /** False if the store failed. */
  private async read(): Promise<boolean> {
    const { rules } = this
    try {
      if (!this.isRegistered) await this.register()
      const began = performance.now()
      const { note, now } = await updateNote(this.store, ({ note, now }) => {
        const { namings } = note
        if (rules.isInUse(namings) || rules.ofThisService(namings).some((other) => rules.isStrange(other))) return note
        if (this.hadTurn && now < rules.othersEnd(namings) + LEAST_TURN_MS) return note
        return { ...note, namings: rules.takeOver(namings, now) }
      })
      if (rules.isInUse(note.namings)) await this.enterTurn(rules.othersEnd(note.namings), now)
      else this.standDown()
      this.readAt = began
      return true
    } catch (error) {
      if (!isRefusedByPause(error))
        this.guard.emit({ type: 'fault', source: 'store', message: messageOf(error), id: undefined })
      return false
    }
  }

  private async enterTurn(startsAt: number, now: number): Promise<void> {
    if (startsAt > now) await sleep(Math.min(startsAt - now, TURN_MS))
    this.standing = { startsAt }
    this.hadTurn = true
  }

  private standDown(): void {
    if ('refusal' in this.standing && this.standing.refusal === GATEWAY_REFUSALS.superseded) return
    this.standing = { refusal: GATEWAY_REFUSALS.superseded }
    this.logger.error({}, 'a gateway with another --tenant has taken over, so this one refuses guarded requests')
  }
}
