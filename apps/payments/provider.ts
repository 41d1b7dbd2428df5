import { request } from 'undici'

export interface ProviderOrder {
  readonly operationId: string
  readonly kind: 'payout' | 'payin' | 'charge'
  readonly amount: number
  readonly currency: string
  readonly reference: string
  /** The phone number or Bre-B key. */
  readonly party: string | null
  /** Where a pay-in's webhook goes. */
  readonly webhookUrl: string
}

/** After `timed-out` or `failed`, the order may have been paid. `voided` is a rejection of an id that we voided. */
export type ProviderAnswer = 'accepted' | 'rejected' | 'voided' | 'timed-out' | 'failed'

export interface Provider {
  /** Sends the order once. */
  send(order: ProviderOrder): Promise<ProviderAnswer>
  /** Atomically, the provider either has paid this id or refuses it for ever. Throws if it cannot say. */
  void(operationId: string): Promise<'paid' | 'voided'>
}

/** `fetch` would follow a redirect, and send a POST again after a 421. */
export function httpProvider(baseUrl: string, timeoutMs: number): Provider {
  const post = async (path: string, body: object): Promise<{ status: number; state: unknown }> => {
    const response = await request(baseUrl.replace(/\/$/, '') + path, {
      method: 'POST',
      headers: { 'content-type': 'application/json' },
      body: JSON.stringify(body),
      signal: AbortSignal.timeout(timeoutMs),
    })
    const json = await response.body.text()
    return { status: response.statusCode, state: response.statusCode < 300 ? JSON.parse(json).state : undefined }
  }
  return {
    async send(order) {
      try {
        const { status, state } = await post('/orders', order)
        // A success in words that we do not know is not known to be one.
        if (state === 'paid' || (state === 'pending' && order.kind === 'payin')) return 'accepted'
        if (status === 410) return 'voided'
        return status >= 400 && status < 500 && ![408, 409, 499].includes(status) ? 'rejected' : 'failed'
      } catch (error) {
        return (error as Error).name === 'TimeoutError' ? 'timed-out' : 'failed'
      }
    },
    async void(operationId) {
      const { status, state } = await post(`/orders/${operationId}/void`, {})
      if (state === 'paid' || state === 'voided') return state
      throw new Error(`The provider answered a void with ${status}`)
    },
  }
}
