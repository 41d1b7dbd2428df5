import { request } from 'undici'

export interface ProviderOrder {
  /** The id of the step that sends it. The provider's answers and webhooks name the order by this. */
  readonly operationId: string
  /** The operation id of the partner's request. The provider can be asked by this too. */
  readonly requestId?: string | undefined
  readonly kind: 'payout' | 'payin' | 'charge'
  readonly amount: number
  readonly currency: string
  readonly reference: string
  /** The phone number or Bre-B key. */
  readonly party: string | null
  /** Where a pay-in's webhook goes. */
  readonly webhookUrl: string
}

export interface Reply {
  /** `paid` is the answer to a void that came too late, and `voided` is also the rejection of an id that we voided. */
  readonly state: 'accepted' | 'rejected' | 'paid' | 'voided'
  /** The provider's own id for the order, as on its statement, or ours if it gave none. */
  readonly id: string
}

/** The provider gave no answer, or one that does not say whether it paid. A key keeps the name of such an error. */
export class ProviderError extends Error {
  constructor(
    message: string,
    override readonly name: 'ProviderError' | 'TimeoutError' | 'ConnectionError' = 'ProviderError',
  ) {
    super(message)
  }
}

export interface Provider {
  /** Sends the order once. If this throws, the order may have been paid. */
  send(order: Omit<ProviderOrder, 'webhookUrl'>): Promise<Reply>
  /** Atomically, the provider either has paid this id or refuses it for ever. Throws if it cannot say. */
  void(operationId: string): Promise<Reply>
}

/** `webhookUrl` is known only once the server listens, and a payment may be resumed before that. */
export function httpProvider(baseUrl: string, timeoutMs: number, webhookUrl: Promise<string>): Provider {
  // `fetch` would follow a redirect, and send a POST again after a 421.
  async function post(path: string, body: object): Promise<{ status: number; state?: unknown; id?: string }> {
    const signal = AbortSignal.timeout(timeoutMs)
    try {
      const response = await request(baseUrl.replace(/\/$/, '') + path, {
        method: 'POST',
        headers: { 'content-type': 'application/json' },
        body: JSON.stringify(body),
        signal,
      })
      const json = await response.body.text()
      return { ...(response.statusCode < 300 && JSON.parse(json)), status: response.statusCode }
    } catch (error) {
      if (error instanceof SyntaxError) throw new ProviderError("The provider's answer is not JSON")
      const name = signal.aborted ? 'TimeoutError' : 'ConnectionError'
      throw new ProviderError(`The provider gave no answer: ${(error as Error).message}`, name)
    }
  }

  return {
    async send(order) {
      const {
        status,
        state,
        id = order.operationId,
      } = await post('/orders', { ...order, webhookUrl: await webhookUrl })
      // A success in words that we do not know is not known to be one.
      if (state === 'paid' || (state === 'pending' && order.kind === 'payin')) return { state: 'accepted', id }
      if (status === 410) return { state: 'voided', id }
      if (status >= 400 && status < 500 && ![408, 409, 499].includes(status)) return { state: 'rejected', id }
      throw new ProviderError(`The provider answered an order with ${status}`)
    },
    async void(operationId) {
      const { status, state, id = operationId } = await post(`/orders/${operationId}/void`, {})
      if (state === 'paid' || state === 'voided') return { state, id }
      throw new ProviderError(`The provider answered a void with ${status}`)
    },
  }
}
