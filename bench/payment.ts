import { randomUUID } from 'node:crypto'

export const TENANT = 'merchant-0042'

export interface Order {
  readonly reference: string
  readonly amount: number
}

/** About 300 bytes. */
export function orderFor(key: string): string {
  return `{"reference":"${key}","amount":125000,"currency":"COP","description":"Weekly settlement for the store on Carrera 7","beneficiary":{"name":"Comercial Andina S.A.S.","phoneNumber":"3001234567","account":"0012345678"},"metadata":{"batch":48211,"channel":"api","tags":["weekly","retail"]}}`
}

/** The handler that every contender guards. Its answer is about 300 bytes too, and its id is new on each run. */
export function pay({ reference, amount }: Order): object {
  return {
    id: randomUUID(),
    reference,
    amount,
    currency: 'COP',
    status: 'COMPLETED',
    createdAt: '2026-01-01T00:00:00.000Z',
    fees: { fixed: 900, variable: 1250 },
    provider: { name: 'sandbox', authorization: 'A1B2C3D4E5' },
  }
}
