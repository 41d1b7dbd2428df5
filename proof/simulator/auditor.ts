/** Judges a run by what callers saw and what the provider did. It imports nothing from the product. */

export interface Asked {
  readonly id: number
  readonly tenant: string
  readonly key: string
  readonly amount: number
  readonly sentAt: number
  /** When its handler returned, if it ran. */
  workEndedAt?: number
  answer?: {
    readonly at: number
    readonly status: number
    readonly body: string
    readonly replayed: boolean
    readonly provisional: boolean
  }
}

/** A payment or a decline. Each is the one outcome that its key may have. */
export interface Effect {
  readonly id: number
  readonly tenant: string
  readonly key: string
  readonly amount: number
  readonly declined: boolean
  readonly requestId: number
}

export interface Observed {
  readonly requests: readonly Asked[]
  readonly effects: readonly Effect[]
  /** An owner that answers sooner than this after its work claims to have saved the outcome. */
  readonly saveTimeoutMs: number | undefined
  /** Whatever was still open or waiting, long after the faults had stopped. */
  readonly leftOver: readonly string[]
}

const SAYS_IT_DID_NOT_RUN = /KEY_REUSED|STORE_UNAVAILABLE|rate limited|nothing was sent/

export function isFinal({ answer }: Asked): boolean {
  return answer !== undefined && !answer.provisional && [200, 201, 402].includes(answer.status)
}

export function audit({ requests, effects, saveTimeoutMs, leftOver }: Observed): string[] {
  const faults = leftOver.map((what) => `never settled: ${what}`)
  const sameKey = (a: Asked | Effect, b: Asked | Effect): boolean => a.tenant === b.tenant && a.key === b.key

  for (const effect of effects) {
    const first = effects.find((other) => sameKey(other, effect))
    if (first !== effect)
      faults.push(`two effects: ${effect.tenant}/${effect.key} has payments ${first?.id} and ${effect.id}`)
    if (!requests.some((asked) => sameKey(asked, effect) && isFinal(asked)))
      faults.push(`lost answer: nobody learnt of payment ${effect.id}`)
  }

  for (const asked of requests) {
    const { id, answer, workEndedAt } = asked
    if (!answer) continue
    if (
      !answer.provisional &&
      SAYS_IT_DID_NOT_RUN.test(answer.body) &&
      effects.some(({ requestId }) => requestId === id)
    ) {
      faults.push(`false denial: request ${id} ran, and was answered ${answer.status}`)
    }
    const paymentId = /"payment":(\d+)/.exec(answer.body)?.[1]
    const effect = effects.find((one) => `${one.id}` === paymentId)
    if (effect && effect.tenant !== asked.tenant)
      faults.push(`leak: request ${id} of ${asked.tenant} got the response of ${effect.tenant}`)
    if (!isFinal(asked)) continue
    if (
      !effect ||
      !sameKey(effect, asked) ||
      effect.amount !== asked.amount ||
      effect.declined !== (answer.status === 402)
    ) {
      faults.push(`false answer: request ${id} got ${answer.status} ${answer.body}, which is not its payment`)
    }

    const saved =
      answer.replayed ||
      (saveTimeoutMs !== undefined && workEndedAt !== undefined && answer.at - workEndedAt < saveTimeoutMs)
    for (const later of saved ? requests : []) {
      if (!later.answer || later.sentAt < answer.at || !sameKey(later, asked) || later.amount !== asked.amount) continue
      const same =
        isFinal(later) &&
        later.answer.body.includes(`"payment":${paymentId},`) &&
        (!answer.replayed || later.answer.body === answer.body)
      if (!same && later.answer.status !== 503) {
        faults.push(
          `changed answer: request ${id} got ${answer.body}, and then request ${later.id} got ${later.answer.status} ${later.answer.body.slice(0, 90)}`,
        )
      }
    }
  }
  return faults
}
