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

/** `voided` is a rejection of an id that we voided. */
export type ProviderAnswer = 'accepted' | 'rejected' | 'paid' | 'voided'

/** The provider gave no answer, or one that does not say whether it paid. */
export class ProviderError extends Error {
  constructor(
    message: string,
    readonly answered: boolean,
  ) {
    super(message)
  }
}

export interface Provider {
  /** Sends the order once. If this throws, the order may have been paid. */
  send(order: Omit<ProviderOrder, 'webhookUrl'>): Promise<ProviderAnswer>
  /** Atomically, the provider either has paid this id or refuses it for ever. Throws if it cannot say. */
  void(operationId: string): Promise<'paid' | 'voided'>
}

/** `webhookUrl` is known only once the server listens, and a payment may be resumed before that. */
export function httpProvider(baseUrl: string, timeoutMs: number, webhookUrl: Promise<string>): Provider {
  // `fetch` would follow a redirect, and send a POST again after a 421.
  async function post(path: string, body: object): Promise<{ status: number; state: unknown }> {
    let answered = false
    try {
      const response = await request(baseUrl.replace(/\/$/, '') + path, {
        method: 'POST',
        headers: { 'content-type': 'application/json' },
        body: JSON.stringify(body),
        signal: AbortSignal.timeout(timeoutMs),
      })
      const json = await response.body.text()
      answered = true
      return { status: response.statusCode, state: response.statusCode < 300 ? JSON.parse(json).state : undefined }
    } catch (error) {
      const cause = answered ? 'its answer is not JSON' : (error as Error).message
      throw new ProviderError(`The provider failed: ${cause}`, answered)
    }
  }

  return {
    async send(order) {
      const { status, state } = await post('/orders', { ...order, webhookUrl: await webhookUrl })
      // A success in words that we do not know is not known to be one.
      if (state === 'paid' || (state === 'pending' && order.kind === 'payin')) return 'accepted'
      if (status === 410) return 'voided'
      if (status >= 400 && status < 500 && ![408, 409, 499].includes(status)) return 'rejected'
      throw new ProviderError(`The provider answered an order with ${status}`, true)
    },
    async void(operationId) {
      const { status, state } = await post(`/orders/${operationId}/void`, {})
      if (state === 'paid' || state === 'voided') return state
      throw new ProviderError(`The provider answered a void with ${status}`, true)
    },
  }
}
