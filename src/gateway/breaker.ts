import { type HeaderMap, routingOf } from './headers.js'
import type { Outgoing } from './upstream.js'

export type Target = Pick<Outgoing, 'path' | 'headers'>

/** Hears the upstream's status for a request that was let through. */
export type Report = (status: number) => void

/** What an ingress answers when it has no backend. */
export function meansDown(status: number): boolean {
  return status === 502 || status === 503 || status === 504
}

/** A check has no effect. It resolves with why it failed, or with undefined if the API answered. */
interface BreakerParts {
  check(headers: HeaderMap): Promise<string | undefined>
  checkPath(path: string, headers: HeaderMap): Promise<string | undefined>
  /** Gets why the check failed when the breaker opens, and undefined when it closes. */
  onChange(failure: string | undefined): void
  /** The check fails while payments are served. */
  onUseless(failure: string): void
}

const CHECK_GAP_MS = 1000
/** How often a check that does not count is tried again. */
const RETRY_GAP_MS = 10_000
/** Each failed trial strands a key, so the rest after it grows. */
const REST_GROWTH = 4
const LONGEST_REST_MS = 60_000

/**
 * It opens when a payment fails and then the health check does, if that check has passed before. It closes when the
 * check passes, or a payment is served.
 */
export class Breaker {
  isOpen = false
  private hasPassed = false
  private hasWarned = false
  private isStopped = false
  private retryAt = 0
  /** Up to two tenants whose payments have failed since the check last passed. */
  private readonly failed = new Set<string>()
  private checking: Promise<void> | undefined
  private timer: NodeJS.Timeout | undefined
  /** While it is open, the next request for this path is sent, as a trial. */
  private trialPath: string | undefined
  private trialAt = 0
  private restMs = 0

  constructor(private readonly parts: BreakerParts) {
    this.check({})
  }

  /** Asked before the claim. */
  mayClaim(tenant: string, target: Target): true | Promise<boolean> {
    return !this.concerns(tenant) || this.isOpenAfterCheck().then((isOpen) => !isOpen || this.offersTrial(target))
  }

  /** Asked after the claim, which takes time. Undefined if the request must not be sent. */
  async pass(tenant: string, target: Target): Promise<Report | undefined> {
    if (this.concerns(tenant) && (await this.isOpenAfterCheck()) && !this.startTrial(target)) return undefined
    // A payment that was sent before the outage says nothing of its end.
    const { isOpen } = this
    const { headers } = target
    return (status) => {
      if (meansDown(status)) this.noteFailed(tenant, routingOf(headers))
      // An ingress can give a 401 or a 429 by itself, so a 4xx proves nothing either way.
      else if (status < 400) this.noteServed(isOpen, headers)
    }
  }

  stop(): void {
    this.isStopped = true
    this.close()
  }

  /** One tenant's failures stop no other's payments. */
  private concerns(tenant: string): boolean {
    return this.failed.size > 1 || this.failed.has(tenant)
  }

  private async isOpenAfterCheck(): Promise<boolean> {
    if (!this.isOpen) await this.checking
    return this.isOpen
  }

  private noteFailed(tenant: string, headers: HeaderMap): void {
    if (!this.hasPassed) return
    if (this.failed.size < 2) this.failed.add(tenant)
    if (!this.isOpen) this.check(headers)
  }

  private noteServed(wasOpen: boolean, headers: HeaderMap): void {
    if (wasOpen && this.isOpen) {
      this.hasPassed = false
      this.close()
    }
    if (this.hasPassed || this.checking || performance.now() < this.retryAt) return
    this.retryAt = performance.now() + RETRY_GAP_MS
    this.check(routingOf(headers), true)
  }

  private check(headers: HeaderMap, isServing = false): void {
    this.checking ??= this.parts.check(headers).then((failure) => {
      this.checking = undefined
      if (this.isStopped) return
      if (failure === undefined) {
        this.hasPassed = true
        this.retryAt = 0
        this.close()
      } else if (this.hasPassed) this.open(failure, headers)
      else if (isServing && !this.hasWarned) {
        this.hasWarned = true
        this.parts.onUseless(failure)
      }
    })
  }

  private open(failure: string, headers: HeaderMap): void {
    this.timer = setTimeout(() => this.check(headers), CHECK_GAP_MS).unref()
    if (this.isOpen) return
    this.isOpen = true
    this.restMs = CHECK_GAP_MS
    this.trialAt = performance.now() + this.restMs
    this.parts.onChange(failure)
  }

  private close(): void {
    this.failed.clear()
    if (!this.isOpen) return
    this.isOpen = false
    this.trialPath = undefined
    clearTimeout(this.timer)
    this.parts.onChange(undefined)
  }

  /** The check may speak for only one backend, and must not stop the others for ever. */
  private async offersTrial(target: Target): Promise<boolean> {
    if (performance.now() < this.trialAt) return false
    this.trialAt = performance.now() + CHECK_GAP_MS
    const path = pathOf(target)
    if (await this.parts.checkPath(path, target.headers)) return false
    this.trialPath = path
    return true
  }

  private startTrial(target: Target): boolean {
    if (this.trialPath !== pathOf(target)) return false
    this.trialPath = undefined
    this.restMs = Math.min(REST_GROWTH * this.restMs, LONGEST_REST_MS)
    this.trialAt = performance.now() + this.restMs
    return true
  }
}

/** A query may hold a credential. */
function pathOf({ path }: Target): string {
  return path.split('?', 1)[0] as string
}
