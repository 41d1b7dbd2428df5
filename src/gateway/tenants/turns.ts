/**
 * A gateway cannot look for keys under a tenant setting that it has not been told of, so only one setting is in use at
 * a time. One that takes over raises the store's fence first, and each gateway checks its turn after each claim.
 */
import type { Engine } from '../../engine/engine.js'
import type { Logger } from '../../engine/events.js'
import { within } from '../../engine/runtime.js'
import { FencedCache } from '../../engine/storage/fenced-cache.js'
import { StoreStoppedError, UnreadableRecordError } from '../../engine/storage/store.js'
import { REFUSALS, type Refusal } from '../../http/answer/refusals.js'
import { GATEWAY_REFUSALS } from '../refusals.js'
import type { Settings } from '../settings.js'
import { finishEndings, NamingRules, readHistory, updateHistory } from './history.js'
import { LiveKeysError, registerNaming } from './register.js'

/** Two gateways that each know the other's setting could take the turn back and forth, and neither would serve. */
const LEAST_TURN_MS = 10_000

export class Turns {
  private readonly rules: NamingRules
  private readonly isInUse: FencedCache<boolean>
  /** As this gateway last knew it. Only `confirm` lets work run. */
  private standing: 'unregistered' | 'waiting' | 'serving' | 'superseded' = 'unregistered'
  private hadTurn = false
  private taking: Promise<Refusal | undefined> | undefined

  constructor(
    private readonly settings: Settings,
    private readonly engine: Engine,
    private readonly logger: Logger,
  ) {
    this.rules = new NamingRules(settings)
    this.isInUse = new FencedCache(async () => this.rules.isInUse((await readHistory(engine.tools.records)).namings))
  }

  /** Throws if live keys could run again under the settings. On a stopped store, that check waits until it serves. */
  async start(): Promise<void> {
    try {
      await this.register()
    } catch (error) {
      if (!(error instanceof StoreStoppedError)) throw error
    }
  }

  /** Call it before a key is looked up. It asks the store only while this gateway does not have the turn. */
  async take(): Promise<Refusal | undefined> {
    if (this.standing === 'serving') return undefined
    const { runtime, settings } = this.engine.tools
    this.taking ??= this.takeOver().finally(() => (this.taking = undefined))
    return within(runtime, settings.storeTimeoutMs, 'The store', this.taking).catch(() => REFUSALS.unavailable)
  }

  /** Call it once a key is claimed, with that claim's fence. With a refusal, the work must not start. */
  async confirm(fence: number | undefined): Promise<Refusal | undefined> {
    try {
      if (await this.isInUse.at(fence)) return undefined
      if (this.standing === 'serving') this.standing = 'waiting'
      const refusal = await this.take()
      if (refusal) return refusal
      // The claim was made outside the turn. That is harmless only with no other setting, as after a loss of the note.
      const { namings } = await readHistory(this.engine.tools.records)
      const isAlone = this.rules.isInUse(namings) && this.rules.ofThisService(namings).length === 1
      return isAlone ? undefined : REFUSALS.unavailable
    } catch {
      return REFUSALS.unavailable
    }
  }

  private async register(): Promise<void> {
    await registerNaming(this.settings, this.engine, this.logger)
    this.standing = 'waiting'
  }

  private async takeOver(): Promise<Refusal | undefined> {
    const { rules } = this
    const { records, events } = this.engine.tools
    try {
      if (this.standing === 'unregistered') await this.register()
      let { namings } = await updateHistory(records, (history, now) => {
        const isTooSoon = this.hadTurn && now < rules.lastChange(history.namings) + LEAST_TURN_MS
        const own = rules.ofThisService(history.namings)
        if (isTooSoon || own.some((other) => rules.isStrange(other))) return history
        // If the store has lost the note, any key that it still has may be this setting's.
        return { ...history, namings: rules.takeOver(history.namings, own.length === 0 ? 0 : now) }
      })
      if (rules.hasTakenOver(namings) && !rules.isInUse(namings)) ({ namings } = await finishEndings(records, rules))
      if (!rules.isInUse(namings)) return this.standDown()
      this.isInUse.forget()
      this.standing = 'serving'
      this.hadTurn = true
      return undefined
    } catch (error) {
      // A call that the store failed has been reported already.
      if (error instanceof LiveKeysError || error instanceof UnreadableRecordError) events.fault('store', error)
      throw error
    }
  }

  private standDown(): Refusal {
    if (this.standing !== 'superseded')
      this.logger.error({}, 'a gateway with another --tenant has taken over, so this one refuses guarded requests')
    this.standing = 'superseded'
    return GATEWAY_REFUSALS.superseded
  }
}
